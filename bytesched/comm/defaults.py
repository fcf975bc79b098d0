"""How the MPI library is tuned on this host.

The launcher's keeper runs this file too, for scripts that import mpi4py before they use bytesched.
So it imports only the standard library.
"""

import glob
import os

# Variables that tune the MPI library. A value that the user has set wins.
TRANSPORT_DEFAULTS = {
    # UCX reads one segment a poll, and its own are 8 KiB.
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    # Over TCP, a rendezvous handshake queues behind data, twice. Credit does its job here.
    "OMPI_MCA_btl_tcp_eager_limit": str(1100 << 10),
    "OMPI_MCA_btl_tcp_max_send_size": str(1100 << 10),
}
if not glob.glob("/sys/class/infiniband/*"):  # where rendezvous is what makes RDMA zero-copy
    TRANSPORT_DEFAULTS["UCX_RNDV_THRESH"] = "intra:auto,inter:inf"


def apply() -> None:
    for name, value in TRANSPORT_DEFAULTS.items():
        os.environ.setdefault(name, value)
