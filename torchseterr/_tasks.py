"""Which asyncio task is running, without importing asyncio for programs that have none."""

import sys


def in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and asyncio.events._get_running_loop() is not None


def running_task() -> object:
    return sys.modules["asyncio"].current_task() if in_event_loop() else None
