"""Starts users' servers as JupyterHub does: hub.py NAMESPACE USER...

It reads the hub's configuration from its input, and ends once each server's pod runs.
"""

import asyncio
import importlib
import sys
from types import SimpleNamespace


async def main(namespace: str, users: list[str]) -> None:
    # By name, because only the cluster's tests install these.
    kubespawner, traitlets = map(importlib.import_module, ["kubespawner", "traitlets.config"])
    config = traitlets.Config()
    exec(sys.stdin.read(), {"c": config})
    spawners = [
        kubespawner.KubeSpawner(
            config=config,
            namespace=namespace,
            user=SimpleNamespace(name=name, id=number, url=f"/user/{name}/"),
            # Stands in for the hub's database.
            _mock=True,
        )
        for number, name in enumerate(users)
    ]
    await asyncio.gather(*(spawner.start() for spawner in spawners))
    await kubespawner.KubeSpawner._stop_all_reflectors()
    await spawners[0].api.api_client.close()


asyncio.run(main(sys.argv[1], sys.argv[2:]))
