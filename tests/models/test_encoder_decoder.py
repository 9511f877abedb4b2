"""The translation model, its beam search and BLEU."""

import functools
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sacrebleu
from scipy.special import log_softmax, softmax

import benchharness as bh
from benchharness.datasets.core.dataset import Location
from benchharness.datasets.translation.pairs import as_batch
from benchharness.hyperparameters.config import read_config
from benchharness.metrics.beam_search import beam_search
from benchharness.metrics.translation import bleu
from benchharness.training.inspection import model_cost, parameter_table
from benchharness.training.workload.scaling import find_scaling
from tests.datasets.written_data import load, read_all
from tests.datasets.written_pairs import TINY_TRANSLATION, pairs, write_aligned
from tests.support import assert_same_trial, hparams, run

VOCAB, END, LENGTH = 4, 2, 4
SPEC = bh.DataSpec(input_shape=(LENGTH,), output_shape=(LENGTH, VOCAB), input_kind="token_pairs")
MODEL = bh.registry.models.get("encoder_decoder")(SPEC, emb_dim=8, num_heads=2, mlp_dim=6)
forward = jax.jit(functools.partial(MODEL.apply, train=False))


def inputs_of(rows, length=LENGTH):
    return as_batch(rows, length, END)["inputs"]


@functools.cache
def variables(seed):
    """Large enough that each token depends on those before it."""
    init = functools.partial(MODEL.init, train=False)
    shapes = jax.eval_shape(init, jax.random.key(0), inputs_of([[([END], [END])]]))
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.9, x.shape).astype(np.float32), shapes)


def sentences(count, seed):
    rng = np.random.default_rng(seed)
    return [[*rng.choice([0, 1, 3], rng.integers(0, LENGTH)), END] for _ in range(count)]


def reference_logits(params, source, target):
    """One pair, in float64, with no padding, segments or cache."""
    params = jax.tree.map(np.float64, params)

    def norm(p, x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]

    def attend(p, x, seen, mask=True):
        q, k, v = (
            np.einsum("ld,dhk->hlk", y, p[name]["kernel"])
            for name, y in (("query", x), ("key", seen), ("value", seen))
        )
        weights = softmax(np.where(mask, q @ k.mT / 2, -np.inf), axis=-1)
        return np.einsum("hlk,hkd->ld", weights @ v, p["out"]["kernel"])

    def stack(name, tokens, encoded=None):
        angles = np.arange(len(tokens))[:, None] / 10_000 ** (np.arange(4) / 4)
        x = params["embed"]["embedding"][tokens] + np.c_[np.sin(angles), np.cos(angles)]
        for p in (params[f"{name}_0"], params[f"{name}_1"]):
            normed = norm(p["attention_norm"], x)
            mask = encoded is None or np.tri(len(x), dtype=bool)
            x = x + attend(p["attention"], normed, normed, mask)
            if encoded is not None:
                x = x + attend(p["source_attention"], norm(p["source_norm"], x), encoded)
            hidden = np.maximum(norm(p["mlp_norm"], x) @ p["up"]["kernel"] + p["up"]["bias"], 0)
            x = x + hidden @ p["down"]["kernel"] + p["down"]["bias"]
        return norm(params[f"{name}_norm"], x)

    decoded = stack("decoder", [0, *target[:-1]], stack("encoder", source))
    return decoded @ params["embed"]["embedding"].T / np.sqrt(8)


@pytest.mark.parametrize("per_row", [1, 3])
@pytest.mark.sampled("3")
def test_padding_and_packing_change_no_pair(per_row):
    written = list(zip(sentences(6, 0), sentences(6, 1), strict=True))
    inputs = inputs_of([written[i : i + per_row] for i in range(0, 6, per_row)], length=12)
    logits = np.asarray(forward(variables(0), inputs))
    assert np.isfinite(logits).all()
    for number, pair in enumerate(written):
        row, segment = divmod(number, per_row)
        own = logits[row][inputs["target_segments"][row] == segment + 1]
        np.testing.assert_allclose(own, reference_logits(variables(0)["params"], *pair), atol=1e-4)


@functools.partial(jax.jit, static_argnums=2)
def search(variables, inputs, beam_size, alpha):
    encoded, cache = MODEL.apply(variables, inputs, beam_size, method="start_decoding")
    step = functools.partial(MODEL.apply, variables, encoded, method="decode_step")
    return beam_search(step, cache, inputs["end_token"], beam_size, LENGTH, alpha)


def log_probs(seed, source, target):
    return log_softmax(reference_logits(variables(seed)["params"], source, target), axis=-1)


def padded(tokens):
    return [*tokens, *[END] * (LENGTH - len(tokens))]


def test_a_wide_beam_with_the_cache_equals_exhaustive_search():
    everything = [[*s, END] for n in range(LENGTH) for s in itertools.product([0, 1, 3], repeat=n)]
    sources, lengths = sentences(3, 2), set()
    inputs = inputs_of([[(source, [END])] for source in sources])
    for seed in range(4):
        totals = [
            [log_probs(seed, source, t)[range(len(t)), t].sum() for t in everything]
            for source in sources
        ]
        for alpha in (0.0, 0.6, 1.5, 2.5, 4.0, 6.0):
            scores = np.array(totals) / [((5 + len(t)) / 6) ** alpha for t in everything]
            best = [everything[index] for index in scores.argmax(1)]
            found = search(variables(seed), inputs, 54, alpha)
            assert found.tolist() == [padded(tokens) for tokens in best]
            lengths |= set(map(len, best))
    assert len(lengths) > 2


def plain_beam_search(seed, source, size):
    alive, ended = [(0.0, [])], []
    for _ in range(LENGTH):
        longer = [
            (total + own, [*tokens, token])
            for total, tokens in alive
            for token, own in enumerate(log_probs(seed, source, [*tokens, END])[-1])
        ]
        longer = sorted(longer, reverse=True)[: 2 * size]
        ended += [(p / ((5 + len(t)) / 6) ** 0.6, t) for p, t in longer if t[-1] == END]
        alive = [(p, t) for p, t in longer if t[-1] != END][:size]
    return max(ended or alive)[1]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.sampled("2")
def test_a_narrow_beam_equals_one_without_a_cache(size):
    sources = sentences(3, 3)
    inputs = inputs_of([[(source, [END])] for source in sources])
    for seed in range(8):
        expected = [padded(plain_beam_search(seed, source, size)) for source in sources]
        assert search(variables(seed), inputs, size, 0.6).tolist() == expected


@pytest.mark.parametrize("noise", [0.0, 0.2, 0.8, 1.0])
def test_bleu_equals_sacrebleus(noise):
    rng, words = np.random.default_rng(0), ["A", "a", "dog,", "runs.", "1.5", "&amp;", "über-all"]
    truths = [" ".join(rng.choice(words, rng.integers(0, 12))) for _ in range(40)]
    guesses = [
        " ".join(w if rng.random() > noise else rng.choice(["", "x"]) for w in truth.split())
        for truth in truths
    ]
    metric = bleu(guesses, truths, to_text=str)
    sums = np.sum([metric.statistics(*row) for row in zip(guesses, truths, strict=True)], axis=0)
    assert metric.score(*sums) == sacrebleu.corpus_bleu(guesses, [truths]).score


def test_bleu_names_its_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu.metrics", None)
    with pytest.raises(bh.InputError, match="install the extra `text`"):
        bleu([], [], str)


@pytest.mark.exhaustive
def test_the_full_recipe_has_algoperfs_parameters_with_their_roles():
    config = read_config(bh.build_hparams(hparam_file="algoperf_wmt"))
    assert model_cost(config, Location())["num_params"] == 133_521_408
    table = parameter_table(config, Location())
    roles = {"embedding": "embedding", "kernel": "hidden", "bias": "bias", "scale": "scale"}
    assert list(table.role) == [roles[path.rpartition("/")[2]] for path in table.path]
    kernels = table[table.role == "hidden"]
    assert len(kernels) == 6 * 6 + 6 * 10 and {*kernels.fan_in, *kernels.fan_out} == {1024}


@pytest.mark.slow
def test_muon_learns_to_translate_and_the_trial_resumes_exactly(tmp_path):
    settings = TINY_TRANSLATION | {"emb_dim": 32, "mlp_dim": 32, "label_smoothing": 0.1}
    rates = {"schedule": "cosine", "base_lr": 0.02}
    hps = hparams(
        model="encoder_decoder", optimizer="muon", lr_hparams=rates, batch_size=8, **settings
    )
    data_dir = write_aligned(tmp_path / "data")
    options = {"num_train_steps": 150, "eval_steps": [7], "data_dir": data_dir}
    first, last = run(hps, tmp_path / "unbroken", **options)
    assert first["valid/bleu"] + 20 < last["valid/bleu"] < 100
    for _ in bh.train(hps, tmp_path / "broken", **options):
        break
    assert len(run(hps, tmp_path / "broken", **options)) == 1
    assert_same_trial(tmp_path / "broken", tmp_path / "unbroken")

    dataset = load("aligned_text", data_dir, tokenizer="unigram:48", max_target_length=24)
    assert (tmp_path / "broken" / "sentencepiece.model").read_bytes() in dataset.files.values()
    model = bh.registry.models.get("encoder_decoder")(
        dataset.spec, emb_dim=32, num_heads=2, num_layers=1, mlp_dim=32
    )
    apply = functools.partial(
        model.apply, {"params": bh.load_checkpoint(tmp_path / "broken")["params"]}
    )

    @jax.jit
    def translate(inputs):
        encoded, cache = apply(inputs, 4, method="start_decoding")
        step = functools.partial(apply, encoded, method="decode_step")
        return beam_search(step, cache, jnp.full(13, END), 4, 24, 0.6)

    found = map(dataset.to_text, translate(read_all(dataset.splits["valid"])["inputs"]))
    truths = [english for _, english in pairs(13, seed=1)]
    assert last["valid/bleu"] == sacrebleu.corpus_bleu(list(found), [truths]).score


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("change", [{"remat": "layer"}, {"model_dtype": "bfloat16"}], ids=str)
def test_remat_and_bfloat16_change_only_rounding(tmp_path, change):
    options = {"num_train_steps": 3, "eval_steps": [3], "data_dir": write_aligned(tmp_path / "d")}
    settings = TINY_TRANSLATION | {"model": "encoder_decoder", "batch_size": 8, "dropout_rate": 0}
    plain, changed = (
        run(hparams(**settings, **own), tmp_path / name, **options)[-1]
        for name, own in (("plain", {}), ("changed", change))
    )
    for column in ("train_cost", "grad_norm", "valid/ce_loss"):
        assert changed[column] == pytest.approx(plain[column], rel=0.03)


@pytest.mark.parametrize("logit_scale", [None, 0.5])
def test_mup_refuses_a_logit_scale_that_follows_the_width(tmp_path, logit_scale):
    base = {"emb_dim": 4, "num_heads": 1}
    scaled = {"parameterization": "mup", "base_hparams": base, "logit_scale": logit_scale}
    config = read_config(hparams(model="encoder_decoder", **TINY_TRANSLATION, **scaled))
    inputs = as_batch([[([1, END], [1, END])]], LENGTH, END)["inputs"]
    scaling = find_scaling(config.model, config.training, SPEC, inputs)
    assert scaling.multipliers == {("/embed", "attend"): 0.5}
    assert ["scaled twice" in fault for fault in scaling.faults] == ([] if logit_scale else [True])
    if not logit_scale:
        options = {"data_dir": write_aligned(tmp_path / "data"), "num_train_steps": 1}
        with pytest.raises(bh.InputError, match="scaled twice"):
            list(bh.train(config.to_dict(), tmp_path / "trial", **options))
