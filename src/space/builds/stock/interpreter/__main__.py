"""The template's start command."""

import asyncio
import os
import pwd

from .contexts import Contexts
from .limits import PORT
from .routes import Routes
from .wire import serve


async def main() -> None:
    user = pwd.getpwnam("user")
    if os.getuid() == 0:  # A template that is built on this one may end with USER root.
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    path = f"{user.pw_dir}/.local/bin:{os.environ['PATH']}"
    os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name, PATH=path)
    contexts = Contexts(user.pw_dir)
    # The base snapshot is taken once the port is open.
    await contexts.default("python").warm_up()
    await serve(PORT, Routes(contexts).answer)


if __name__ == "__main__":
    asyncio.run(main())
