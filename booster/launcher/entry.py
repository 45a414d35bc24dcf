"""Where a worker or the fork server starts: `python entry.py worker|fork-server [-m] SCRIPT [ARGUMENT...]`."""

import os
import sys


def main() -> None:
    has_script_folder = not getattr(sys.flags, "safe_path", False)
    if has_script_folder:
        del sys.path[0]
    # The launcher may have found this package in its working directory, which is not on the script's path.
    sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    import booster  # noqa: F401

    del sys.path[0]
    from booster.launcher import script

    role, *command = sys.argv[1:]
    script.prepare(command, has_script_folder)
    if role == "worker":
        script.run(command, None)
    else:
        from booster.launcher import fork_server

        script.run(*fork_server.serve())


if __name__ == "__main__":
    main()
