"""`booster run`: torch's elastic agent, with restarts that take no imports, and a watch for ranks that hang.

Each host has these processes:

    launcher      `command`, `agent` and what they import. It is the parent of all the others.
    workers       The script. The first ones are new interpreters, and later ones are forks of the fork server.
    fork server   It imports the libraries that the first worker imports, and never runs the user's code.
    janitor       It ends the others if the launcher is killed.

Workers and the fork server start in `entry`. Nothing that it imports may import torch, as the script goes first.
"""
