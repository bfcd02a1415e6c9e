"""A plugin of Harbor's that holds each agent back until every trial's environment is up."""

import asyncio

from harbor.models.job.plugin import BaseJobPlugin


class Together(BaseJobPlugin):
    async def on_job_start(self, job):
        self._waiting, released = 0, asyncio.Event()

        async def on_agent_started(_):
            self._waiting += not released.is_set()
            if self._waiting == job.config.n_concurrent_trials:
                released.set()
            await released.wait()

        async def on_trial_ended(_):  # One that failed to start must not hold the others for ever.
            released.set()

        job.on_agent_started(on_agent_started).on_trial_ended(on_trial_ended)
        self._report = job.job_dir / "together.txt"

    async def on_job_end(self, job_result):
        self._report.write_text(str(self._waiting))
