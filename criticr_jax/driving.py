"""What `collect` and `probe` share: from an agent's settings to a finished folder."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any

import uvloop

from criticr_jax.agent.assembly import Cast, open_agent
from criticr_jax.agent.driver import Driver, Loop
from criticr_jax.agent.settings import AgentSettings
from criticr_jax.agent.tally import Tally, add_summaries
from criticr_jax.configs import CollectConfig, ProbeConfig
from criticr_jax.data.collection import Collection
from criticr_jax.data.folders import Folder
from criticr_jax.data.question_queue import QuestionQueue
from criticr_jax.data.questions import Question
from criticr_jax.data.termination import TERMINATED, on_sigterm
from criticr_jax.data.trajectories import Trajectory


def fill_folder[Work: (Question, Trajectory)](
    config: CollectConfig | ProbeConfig,
    folder: Folder,
    questions: QuestionQueue[Work],
    make_loop: Callable[[Cast, Executor], Loop[Work]],
    tally: Tally,
) -> dict[str, Any]:
    collection, earlier = Collection(config.out, *config.share), folder.result or {}

    async def drive() -> dict[str, Any]:
        # One thread for JAX models: they would only slow each other, and batches grow meanwhile.
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            async with open_agent(config, config, executor) as cast:
                loop = make_loop(cast, executor)
                folder.reopen()
                driver = Driver(questions, collection, tally, skip_bad_lines=config.skip_bad_lines)
                driving = asyncio.create_task(
                    driver.drive(loop, config.concurrency, folder.require_held)
                )
                # Stopping in order uploads the last questions to an object store.
                with on_sigterm(lambda: driving.get_loop().call_soon_threadsafe(driving.cancel)):
                    try:
                        return await driving | {"adaptations": cast.adaptations}
                    except asyncio.CancelledError:
                        if (task := asyncio.current_task()) and task.cancelling():
                            raise
        raise SystemExit(TERMINATED)

    adaptations = {"adaptations": earlier.get("adaptations", [])}
    summary = add_summaries([run_to_completion(drive()), adaptations])
    summaries = collection.report(summary)
    return folder.finish(add_summaries(summaries)) if summaries else summary


def share_devices(settings: AgentSettings) -> None:
    """Call before JAX starts."""
    from criticr_jax.models.runtime import leave_room_for_llm

    leave_room_for_llm(
        on_cpu=settings.retrieves_on_cpu, memory_fraction=settings.retriever_memory_fraction
    )


def run_to_completion[Result](work: Coroutine[Any, Any, Result]) -> Result:
    """asyncio's own loop allocates 256 kB for each read, which fragments memory without end."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook's thread already runs an event loop.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(uvloop.run, work).result()
    return uvloop.run(work)
