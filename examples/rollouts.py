"""Prepare one sandbox, fork it into 16 rollouts, and collect their scores.

The environment is built once and lives in a process's memory. Every fork finds that process running.
"""

import asyncio

from space import AsyncClient, AsyncSandbox

ROLLOUTS = 16

# Stands for something slow to load: a simulator, a model, a browser that has logged in.
ENVIRONMENT = """
import random
prizes = [random.random() for _ in range(100_000)]
print("ready", flush=True)
with open("/tmp/seed") as pipe:
    # A fork has its parent's generator, so each rollout is given a seed.
    random.seed(pipe.read())
print(max(random.sample(prizes, 10)))
"""


async def roll_out(fork: AsyncSandbox, process_id: str, seed: int) -> float:
    (await fork.run(f"echo {seed} >/tmp/seed")).check()
    result = (await fork.process(process_id).wait()).check()
    return float(result.stdout.split()[-1])


async def main() -> None:
    async with AsyncClient() as client, await client.create(memory_mib=128, max_lifetime="10m") as parent:
        (await parent.run("mkfifo /tmp/seed")).check()
        environment = await parent.spawn(["python3", "-c", ENVIRONMENT])
        await anext(environment)
        await environment.detach()

        batch = {"rollout_of": parent.id}
        try:
            forks = await parent.fork(ROLLOUTS, metadata=batch)
            scores = await asyncio.gather(
                *(roll_out(fork, environment.id, seed) for seed, fork in enumerate(forks))
            )
        finally:
            await client.delete_many(metadata=batch)

    for seed, score in enumerate(scores):
        print(f"rollout {seed}: {score:.6f}")
    print(f"best: {max(scores):.6f}")


if __name__ == "__main__":
    asyncio.run(main())
