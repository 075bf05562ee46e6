"""Say how fast a device and its link are, so that counted operations can be turned into times."""

from typing import NamedTuple


class Machine(NamedTuple):
    """Each field gives the seconds that one such unit of work takes. Only their proportions matter."""

    flop: float
    narrow_flop: float  # in 16 bits
    byte: float  # read or written
    operator: float
    pass_: float  # to start a pass and pack what it sends
    record: float  # to put a call on the tape
    replay: float  # to answer a call from the tape
    deferral: float  # to leave a weight gradient for later
    message: float
    message_byte: float
    is_host: bool = False


MACHINES = {
    # One core, over gloo.
    "cpu": Machine(1 / 80e9, 1 / 80e9, 1 / 12e9, 6e-6, 600e-6, 100e-6, 35e-6, 60e-6, 300e-6, 1 / 1.5e9, is_host=True),
    # A nominal data-centre GPU on a PCIe link. Its host works ahead of it, so Python counts for less.
    "cuda": Machine(1 / 50e12, 1 / 250e12, 1 / 1.5e12, 4e-6, 200e-6, 25e-6, 12e-6, 20e-6, 50e-6, 1 / 20e9),
}
