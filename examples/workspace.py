"""A day's work: bring a project in, test it, try two fixes at once, look at its page, and take it out.

python examples/workspace.py DESTINATION [INDEX_URL]
"""

import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from space import Client, policy

PROJECT = Path(__file__).with_name("project")
FIXES = ["idna.encode(name.strip())", "idna.encode(name, uts46=True)"]
TEST = "python3 -B -m unittest"


def main(destination: str, index: str | None = None) -> None:
    network = policy([urlsplit(index).netloc]) if index else policy(profiles=["packages"])
    env = {"PIP_INDEX_URL": index} if index else {}
    with Client() as client, client.create(network_policy=network, env=env, max_lifetime="30m") as sandbox:
        sandbox.files.upload(PROJECT, "/work")
        sandbox.run("pip install --ignore-installed -r requirements.txt", cwd="/work").check()
        print("before:", "fails" if sandbox.run(TEST, cwd="/work").exit_code else "passes")

        source = sandbox.files.read_text("/work/site_names.py")
        first, second = sandbox.fork(2)
        with first, second:
            passing = []
            for fork, fix in zip((first, second), FIXES, strict=True):
                fork.files.write("/work/site_names.py", source.replace("idna.encode(name)", fix))
                if not fork.run(TEST, cwd="/work").exit_code:
                    passing.append(fork)
                print(f"{fix}:", "passes" if fork in passing else "fails")

            best = passing[0]
            next(iter(best.spawn("python3 -B site_names.py", cwd="/work")))
            with best.ports.forward(8000) as forward:
                print("page:", httpx.get(forward.url, trust_env=False).text)
            best.files.download("/work", destination)


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
