"""Sharded layers in real processes, against the one-rank result."""

import datetime
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from model_support import tiny_llama, tiny_moe
from torch.distributed.tensor import DTensor, init_device_mesh

import gemm8
import gemm8.models
from gemm8 import nn
from gemm8.parallel import ColumnLinear, Embedding, Experts, RowLinear


def assert_close(got, expected, tolerance, what):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    assert (got - expected).float().norm() <= tolerance * expected.float().norm(), what


def linear_layers(n, k, device):
    dense = torch.nn.Linear(k, n).to(device)
    dense.bias.data.normal_()
    for scheme in ("fp8", "fp8-block", "int8"):
        yield nn.Linear.from_float(dense, scheme)
    static = torch.tensor(0.05, device=device)
    yield nn.Linear(*gemm8.quantize(dense.weight, "int8", "tensor"), input_scale=static)
    yield nn.Linear(*gemm8.quantize(dense.weight, "int8"), input_scale=static, input_zero_point=static.int() - 9)
    yield nn.Linear(*gemm8.quantize(dense.weight, "int8", "group"), granularity_a="tensor")
    yield nn.Linear(*gemm8.quantize(dense.weight, "int8", "row"), granularity_a="group", amax_limit=2.0)


def check_linears(group, device):
    # 300 and 420 are cut inside blocks, and 1 leaves ranks empty.
    for (n, k), multiple in [((300, 420), 1), ((300, 420), 128), ((1, 1), 1)]:
        for layer in linear_layers(n, k, device):
            x, what = torch.randn(2, 3, k).to(device), f"{layer}, multiple_of={multiple}"
            whole = layer(x)
            exact = 1e-6 if device == "cpu" or layer.weight.codes.dtype == torch.int8 else 1e-3
            column = ColumnLinear.shard(layer, group, multiple_of=multiple)
            assert_close(column(x), whole[..., column.span], exact, what)
            assert_close(ColumnLinear.shard(layer, group, gather=True, multiple_of=multiple)(x), whole, exact, what)
            for share in (False, True):
                row = RowLinear.shard(layer, group, share_scales=share, multiple_of=multiple)
                assert_close(row(x[..., row.span]), whole, exact if share else 0.06, f"{what}, share_scales={share}")


def check_column_into_row(group, device):
    up, down = (nn.Linear.from_float(torch.nn.Linear(*sizes).to(device), "int8") for sizes in [(64, 301), (301, 64)])
    x = torch.randn(5, 64).to(device, torch.bfloat16)
    x[3, 0] = torch.nan
    row = RowLinear.shard(down, group, share_scales=True)
    got, whole = row(ColumnLinear.shard(up, group)(x)), down(up(x))
    assert got[3].isnan().all()
    assert_close(got[:3], whole[:3], 2**-8, "a column layer into a row layer")
    assert row(x.new_empty(0, len(row.span))).shape == (0, 64)
    with pytest.raises(ValueError, match="expected this rank's"):
        row(up(x))


def check_embeddings(group, device):
    for (rows, width), by in itertools.product([(301, 260), (1, 1)], ["vocabulary", "width"]):
        dense, ids = torch.nn.Embedding(rows, width).to(device), torch.arange(rows, device=device).flip(0)[None]
        for table in (
            dense,
            nn.Embedding.from_float(dense, "int8").half(),
            nn.Embedding.from_float(dense, "fp8-block"),
        ):
            shard = Embedding.shard(table, group, by=by)
            assert_close(shard(ids), table(ids), 0, f"{table} by {by}")
    with pytest.raises(ValueError, match="12345"):
        shard(torch.tensor([12345], device=device))


def run_rank(rank, ranks, store, device):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    groups = [None]
    if ranks == 3:  # one whose ranks are not the world's
        pair = dist.new_group([1, 2])
        groups += [pair] * (rank > 0)
    for group in groups:
        torch.manual_seed(0)
        for check in (check_linears, check_column_into_row, check_embeddings):
            check(group, device)
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.slow
@pytest.mark.usefixtures("_loopback")
def test_two_ranks_match_one(device, tmp_path):
    torch.multiprocessing.spawn(run_rank, (2, tmp_path / "store", device), nprocs=2)


@pytest.mark.slow
@pytest.mark.usefixtures("_loopback")
def test_three_ranks_match_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, (3, tmp_path / "store", "cpu"), nprocs=3)


@pytest.mark.slow
@pytest.mark.usefixtures("_loopback")
def test_the_example_matches_one_rank():
    example = Path(__file__).parents[2] / "examples" / "python" / "tensor_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run([*torchrun, "--nproc-per-node", "2", example], check=True, stdout=subprocess.PIPE)
    assert b"2 ranks match one" in result.stdout


@pytest.fixture
def pretend(monkeypatch):
    """Plays all ranks in this process. A rank's group is its number, and the caller does the summing."""

    def start(ranks):
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_world_size", lambda group: ranks)
        monkeypatch.setattr(dist, "get_rank", lambda group: group)
        monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: None)
        return range(ranks)

    return start


def first_layer(model, scheme="int8"):
    gemm8.models.quantize_(model, scheme)
    return model.model.layers[0]


@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_the_parts_of_a_packed_layer_are_split_each_by_itself(scheme, pretend):
    layer, x = first_layer(tiny_llama(kind="phi3", pad_token_id=0), scheme), torch.randn(3, 256)
    qkv, gate_up, parts = layer.self_attn.qkv_proj, layer.mlp.gate_up_proj, [256, 128, 128]
    for rank in pretend(2):
        for packed, sizes, options in [(gate_up, 384, {}), (qkv, parts, {"parts": parts, "multiple_of": 64})]:
            expected = torch.cat([part.chunk(2, -1)[rank] for part in packed(x).split(sizes, -1)], -1)
            assert_close(ColumnLinear.shard(packed, rank, **options)(x), expected, 1e-6, packed)
    with pytest.raises(ValueError, match="qkv_proj is packed"):
        ColumnLinear.shard(qkv, 0, multiple_of=64)


def test_queries_stay_with_their_key_value_head(pretend):
    attention, x = first_layer(tiny_llama(num_attention_heads=12, hidden_size=192)).self_attn, torch.randn(3, 192)
    for rank in pretend(4):
        assert ColumnLinear.shard(attention.q_proj, rank, multiple_of=64).span == range(192 * rank, 192 * rank + 192)
        keys = ColumnLinear.shard(attention.k_proj, rank, multiple_of=64)(x)
        assert torch.equal(keys, attention.k_proj(x).chunk(2, -1)[rank // 2])
    pretend(3)
    with pytest.raises(ValueError, match=r"12 query heads on 2 key-value heads.*another number of ranks"):
        ColumnLinear.shard(attention.q_proj, 0, multiple_of=64)
    attention = first_layer(tiny_llama(num_attention_heads=9, num_key_value_heads=3, hidden_size=144)).self_attn
    pretend(2)
    with pytest.raises(ValueError, match="multiple_of=192"):
        ColumnLinear.shard(attention.q_proj, 0, multiple_of=64)


@pytest.mark.parametrize("by", ["expert", "width"])
@pytest.mark.parametrize("scheme", ["int8", "fp8-block"])
def test_the_shards_of_experts_sum_to_the_layer(scheme, by, pretend, device):
    experts = first_layer(tiny_moe(moe_intermediate_size=384), scheme).mlp.experts.to(device)
    inputs = [each.to(device) for each in (torch.randn(9, 256), torch.randint(4, (9, 2)), torch.rand(9, 2))]
    total = sum(Experts.shard(experts, rank, by=by)(*inputs) for rank in pretend(2))
    assert_close(total, experts(*inputs), 0.02 if by == "width" else 1e-3, by)
    pretend(100)
    with pytest.raises(ValueError, match="fewer ranks"):
        Experts.shard(experts, 0, by=by)


def test_mxfp4_experts_are_dealt_out_whole(pretend, device):
    w13, w2 = (
        gemm8.pack_mxfp4(torch.randint(256, (4, rows, 32)).byte(), torch.randint(120, 124, (4, rows, 2)).byte())
        for rows in (128, 64)
    )
    experts = nn.Experts(*w13, *w2).to(device)
    inputs = [each.to(device) for each in (torch.randn(9, 64), torch.randint(4, (9, 2)), torch.rand(9, 2))]
    total = sum(Experts.shard(experts, rank)(*inputs) for rank in pretend(2))
    assert_close(total, experts(*inputs), 1e-3, "expert")
    with pytest.raises(ValueError, match="MXFP4"):
        Experts.shard(experts, 0, by="width")


@pytest.mark.parametrize("activation", [gemm8.Activation("relu2", gated=False), gemm8.Activation(interleaved=True)])
def test_experts_of_other_layouts_are_cut_by_width(activation, pretend):
    w13, w2 = (gemm8.quantize(torch.randn(4, rows, 128), "int8") for rows in (128 * (1 + activation.gated), 128))
    experts, inputs = nn.Experts(*w13, *w2, activation=activation), (torch.randn(9, 128), torch.randint(4, (9, 2)))
    total = sum(Experts.shard(experts, rank, by="width")(*inputs, torch.ones(9, 2)) for rank in pretend(2))
    assert_close(total, experts(*inputs), 0.03, activation)


@pytest.mark.parametrize(("vocabulary", "shares"), [(250682, [31336] * 7 + [31330]), (5, [2, 2, 1, 0])])
def test_the_shards_of_many_ranks_sum_to_the_table(vocabulary, shares, pretend):
    table, ids = nn.Embedding.from_float(torch.nn.Embedding(vocabulary, 4), "fp8-block"), torch.arange(vocabulary)
    pretend(len(shares))
    shards = [Embedding.shard(table, rank) for rank in range(len(shares))]
    assert [len(shard.span) for shard in shards] == shares
    assert torch.equal(sum(shard(ids) for shard in shards), table(ids))


def test_what_cannot_be_sharded_is_refused():
    dense = torch.nn.Linear(4, 4)
    with pytest.raises(TypeError, match="quantize first"):
        ColumnLinear.shard(dense)
    with pytest.raises(ValueError, match="init_process_group"):
        RowLinear.shard(nn.Linear.from_float(dense))
    with pytest.raises(ValueError, match="by is 'rows'"):
        Embedding.shard(torch.nn.Embedding(4, 4), by="rows")


@pytest.mark.usefixtures("_loopback")
def test_a_layer_refuses_a_dtensor(tmp_path, request):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    request.addfinalizer(dist.destroy_process_group)
    mesh, operands = init_device_mesh("cpu", (1,)), (*gemm8.quantize(torch.randn(16, 16), "int8"), torch.ones(16))
    for place in range(3):
        with pytest.raises(TypeError, match="DTensor"):
            nn.Linear(*(DTensor.from_local(each, mesh) if at == place else each for at, each in enumerate(operands)))
