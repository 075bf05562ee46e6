import pytest
import torch
import torch.distributed as dist

from launching import launch
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.replay.chunks import Packet


class TwoLanes(Transport):
    """Sends floats as it would send CUDA tensors: apart from the frame, on a channel for each direction."""

    def __init__(self, ranks):
        ranks.has_device_lane = True
        super().__init__(ranks)

    def uses_block(self, tensor):
        return tensor.is_floating_point()


def connected(kind):
    dist.init_process_group("gloo")
    ranks = Ranks(2, torch.device("cpu"), None)
    transport = kind(ranks)
    transport.connect([(0, 1), (1, 0)])
    return transport, 1 - ranks.stage


def contents(length, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(2, 3, length, 5, generator=generator)
    return [
        values.contiguous(memory_format=torch.channels_last),
        values.transpose(0, 2).bfloat16(),
        values[:, 0, ::2].double(),
        values[0, 0, :1].expand(4, 5),
        values > 0,
        values.long().sum(),
        torch.empty(0, 3),
        values[0, 0].to_sparse(),
    ]


@pytest.mark.parametrize("kind", [Transport, TwoLanes])
def test_packets_arrive_whole_in_any_order_whatever_their_shapes(kind):
    def work(folder):
        transport, peer = connected(kind)
        for lengths in ([4] * 7, [4, 900, 2, 900, 1, 5, 5], [3] * 7):
            transport.expect(peer, [(index, index % 2) for index in range(7)])
            for index, length in enumerate(lengths):
                transport.send(peer, index, index % 2, Packet(("length", length), contents(length, index)))
            for index in (6, 0, 3, 1, 2, 5, 4):
                packet, expected = transport.take(peer, index), contents(lengths[index], index)
                assert packet.header == ("length", lengths[index])
                torch.testing.assert_close(packet.tensors, expected, rtol=0, atol=0)
                assert [tensor.stride() for tensor in packet.tensors[:2]] == [t.stride() for t in expected[:2]]
            transport.finish()

    launch(2, work)


def test_once_shapes_repeat_a_packet_is_one_message_into_a_receive_posted_ahead():
    def work(folder):
        transport, peer = connected(Transport)
        header = "a long tape" * 1000
        for _ in range(2):
            with torch.profiler.profile(record_shapes=True) as profile:
                transport.expect(peer, [(index, "topic") for index in range(3)])
                for index in range(3):
                    transport.send(peer, index, "topic", Packet(header, contents(50, index)))
                    assert transport.take(peer, index).header == header
                transport.finish()
        return [event.name for event in profile.events() if event.name.startswith("c10d::")]

    assert launch(2, work) == [["c10d::recv_"] * 3 + ["c10d::send"] * 3] * 2
