"""`ray start ARGUMENTS`, without the parts that would try addresses outside the two hosts."""

import socket
import sys
from unittest import mock

from ray.scripts import scripts

address = socket.gethostbyname(socket.gethostname())
with (
    # The environment turns this off, so that no other process of Ray probes for its own address.
    mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    mock.patch("ray._private.services.node_ip_address_from_perspective", lambda *_: address),
    mock.patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
):
    offline = ["--disable-usage-stats", '--resources={"TPU": 0}', f"--node-ip-address={address}"]
    scripts.start([*sys.argv[1:], *offline, "--object-store-memory=100000000", "--block"])
