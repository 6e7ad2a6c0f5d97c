"""`batch.legal` has the label and the policy's moves, so a masked loss is finite."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import loader
from loader.table.legal import legal_bits, legal_mask
from loader.table.policy import dense_policy, policy_columns
from loader.table.positions import index_dtype
from tests.helpers import TRITON, convert, first_block, whole, write_dataset

BACKENDS = [{"backend": "numba"}, {"backend": "torch"}, TRITON]
# Black's a2 would now take a1 and itself off the board, and Black's j8 would make two threes.
BEFORE_SUICIDE = ["a1", "b1", "pass", "b2", "pass", "a3", "pass", "d5"]
BEFORE_FORBIDDEN = ["h8", "a1", "i8", "a3", "j9", "a5", "j10", "a7"]
CASES = {
    "go": (5, True, BEFORE_SUICIDE, "a2", "c3"),
    "gomoku": (11, "renju", BEFORE_FORBIDDEN, "j8", "b2"),
}


def masked_loss(batch, target):
    """The loss of even scores. A move without weight adds nothing, whatever its score."""
    scores = torch.zeros(batch.legal.shape).masked_fill(~batch.legal, -torch.inf)
    if target.ndim == 1:
        return F.cross_entropy(scores, target)
    return -(target * scores.log_softmax(1))[target > 0].sum()


def targets(batch):
    """bool (B, num_moves): the label, and the moves that any policy gives weight."""
    label = F.one_hot(batch.move, batch.legal.shape[1]).bool()
    return label | (batch.policy > 0) if "policy" in batch.extras else label


def write_case(folder, name, as_label):
    """One synthetic position, whose label or else whose policy has a move against the rule."""
    size, _, before, against, allowed = CASES[name]
    policy = None if as_label else [None] * 8 + [{allowed: 3, against: 1}]
    with loader.Writer(folder, name, size) as writer:
        moves = [*before, against if as_label else allowed]
        writer.add_game(moves, policy=policy, weight=[0] * 8 + [1])
    return folder


@pytest.mark.parametrize("as_label", [True, False], ids=["label", "policy"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("pad_to", [None, 12])
def test_only_that_move_is_added(tmp_path, name, as_label, pad_to):
    size, legal, before, against, _ = CASES[name]
    rule = None if legal is True else legal
    by_rule = loader.legal_moves([before], name, size, rule=rule, pad_to=pad_to)
    options = {"legal": legal, "pad_to": pad_to}
    write_case(tmp_path, name, as_label)
    for batch in (whole(tmp_path, **options), loader.Dataset(tmp_path, **options)[:]):
        differs = (batch.legal != by_rule).nonzero().tolist()
        assert differs == [[0, loader.cell_number(against, pad_to or size)]]
        assert masked_loss(batch, batch.move if as_label else batch.policy).isfinite()


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda options: options["backend"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("pad_to", [None, 12])
def test_a_mixture_under_every_symmetry(tmp_path, large_tiles, name, backend, pad_to):
    if backend is TRITON:
        pytest.importorskip("triton")
    size, legal, before, *_ = CASES[name]
    by_rule = loader.legal_moves([before], name, size, rule=None if legal is True else legal)
    parts = {write_case(tmp_path / str(each), name, each): 1 for each in (True, False)}
    options = {"legal": legal, "pad_to": pad_to, "augment": True, "epoch_size": 128}
    batch = next(iter(loader.Feed(parts, 128, **options, **backend))).to("cpu")
    for part in (0, 1):
        assert len(batch.inputs[batch.dataset == part].unique(dim=0)) == 8
    assert batch.legal[targets(batch)].all()
    assert (batch.legal.sum(1) == by_rule.sum() + 1).all()


def own_game(folder, num_moves):
    spec = loader.GameSpec("own", (2, 3), num_moves)
    with loader.Writer(folder, spec) as writer:
        boards, legal = np.zeros((20, 2, 3), int), [[turn % 6, 6] for turn in range(20)]
        writer.add_game([turn % 6 for turn in range(20)], boards=boards, legal=legal)
    return folder


@pytest.mark.parametrize("history", ["known", "unknown"])
@pytest.mark.parametrize(
    "name", ["gomoku", "go", "othello", "breakthrough", "chess", "own as bits", "own as a list"]
)
def test_any_labels_and_policies_of_any_game(request, tmp_path, name, history):
    """Random targets on synthetic positions, against the rule's mask and a plain union."""
    if name.startswith("own"):
        source = own_game(tmp_path / "own", 11 if name == "own as bits" else 2000)
    elif name == "chess":
        source = request.getfixturevalue("chess_games")
    else:
        source = request.getfixturevalue("played")[name].dataset
    game, table = first_block(source)
    rng, count = np.random.default_rng(0), len(table)
    moves = rng.integers(game.num_moves, size=count).astype(index_dtype(game.num_moves))
    weights = rng.random((count, game.num_moves)) < 3 / game.num_moves
    weights[:, -1] |= ~weights.any(1)
    table = table.with_columns(move=moves, **policy_columns(weights))
    if history == "unknown":
        table = table.with_columns(depth=np.zeros(count, np.uint8))

    wanted = legal_mask(table, game)
    assert not wanted[np.arange(count), moves].all() and not wanted[weights].all()
    wanted[np.arange(count), moves] = True
    wanted |= dense_policy(table, game.num_moves) > 0
    assert np.array_equal(legal_bits(table, game), np.packbits(wanted, 1, "little"))
    path = write_dataset(tmp_path / "changed", game, table)
    for batch in (whole(path, legal=True), loader.Dataset(path, legal=True)[:]):
        assert batch.legal[targets(batch)].all()
        assert batch.legal.sum(1).tolist() == wanted.sum(1).tolist()


def test_a_stored_entry_without_weight_adds_nothing(tmp_path):
    game, table = first_block(write_case(tmp_path, "go", as_label=False))
    is_label = table["policy_moves"] == table["move"]
    table = table.with_columns(policy=np.where(is_label, 1 << 15, 0).astype(np.uint16))
    by_rule = np.packbits(legal_mask(table, game), 1, "little")
    assert np.array_equal(legal_bits(table, game), by_rule)


def test_katagos_real_games_with_suicide(real_data, tmp_path):
    (file,) = (real_data / "selfplay").rglob("F59D*.sgfs")
    convert(file, tmp_path, game="go", size=9)
    game, table = first_block(tmp_path)
    by_rule = torch.from_numpy(legal_mask(table, game))
    batch = whole(tmp_path, legal=True)
    assert (len(batch.move), (targets(batch) & ~by_rule).sum()) == (834, 18)
    assert torch.equal(batch.legal, by_rule | targets(batch))
    turned = whole(tmp_path, legal=True, augment=True, pad_to=13)
    assert masked_loss(turned, turned.move).isfinite()
