import e2b
import pytest

from sdk import eventually, sh, visit

PRIVATE_SERVER = """
import base64, http.server

class Private(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"ada:letmein").decode():
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()

http.server.ThreadingHTTPServer(("", 8000), Private).serve_forever()
"""


@pytest.fixture(scope="module")
def git(sandbox):
    sandbox.git.configure_user("Ada", "ada@example.test")
    return sandbox.git


@pytest.fixture
def repo(sandbox, git, folder):
    path = f"{folder}/repo"
    git.init(path, initial_branch="main")
    sandbox.files.write(f"{path}/a", "first")
    git.add(path)
    git.commit(path, "First")
    return path


def changes(git, repo):
    return {file.name: (file.status, file.staged) for file in git.status(repo).file_status}


def test_changes_are_staged_committed_and_undone(sandbox, git, repo):
    sandbox.files.write_files([{"path": f"{repo}/{name}", "data": "second"} for name in "ab"])
    git.add(repo, files=["a"])
    assert changes(git, repo) == {"a": ("modified", True), "b": ("untracked", False)}
    git.restore(repo, ["a"], staged=True)
    assert changes(git, repo)["a"] == ("modified", False)

    git.add(repo)
    git.commit(repo, "It's second", author_name="Bo", author_email="bo@example.test")
    assert sh(sandbox, "git log --format='%an: %s'", cwd=repo) == "Bo: It's second\nAda: First"
    git.reset(repo, mode="hard", target="HEAD~")
    assert git.status(repo).is_clean
    assert sandbox.files.read(f"{repo}/a") == "first"


def test_branches_and_configuration(git, repo):
    git.create_branch(repo, "topic")
    assert git.branches(repo) == e2b.GitBranches(["main", "topic"], "topic")
    git.checkout_branch(repo, "main")
    git.delete_branch(repo, "topic")
    assert git.branches(repo) == e2b.GitBranches(["main"], "main")

    git.set_config("user.name", "Local", scope="local", path=repo)
    assert git.get_config("user.name", scope="local", path=repo) == "Local"
    assert (git.get_config("user.name"), git.get_config("user.name", user="root")) == ("Ada", None)


def test_push_clone_and_pull(sandbox, git, repo, folder):
    bare, clone = f"{folder}/bare.git", f"{folder}/clone"
    git.init(bare, bare=True, initial_branch="main")
    git.remote_add(repo, "origin", bare)
    assert (git.remote_get(repo, "origin"), git.remote_get(repo, "absent")) == (bare, None)
    with pytest.raises(e2b.GitUpstreamException):
        git.push(repo, set_upstream=False)
    git.push(repo, remote="origin", branch="main")
    git.clone(f"file://{bare}", clone, branch="main", depth=1)

    git.commit(repo, "Second", allow_empty=True)
    status = git.status(repo)
    assert (status.current_branch, status.upstream, status.ahead) == ("main", "origin/main", 1)
    git.push(repo)
    git.pull(clone)
    assert sh(sandbox, "git log -1 --format=%s", cwd=clone) == "Second"


def test_credentials(sandbox, git, repo, folder):
    sandbox.files.write(f"{folder}/server.py", PRIVATE_SERVER)
    sandbox.commands.run("git update-server-info; python3 ../server.py", cwd=repo, background=True)
    eventually(lambda: visit(sandbox, 8000).status_code == 401, "the server")
    url = "http://127.0.0.1:8000/.git"

    with pytest.raises(e2b.GitAuthException):
        git.clone(url, f"{folder}/refused")
    git.clone(url, f"{folder}/given", username="ada", password="letmein")
    assert git.remote_get(f"{folder}/given", "origin") == url

    git.dangerously_authenticate("ada", "letmein", host="127.0.0.1:8000", protocol="http")
    git.clone(url, f"{folder}/stored")
    assert sandbox.files.read(f"{folder}/stored/a") == "first"
