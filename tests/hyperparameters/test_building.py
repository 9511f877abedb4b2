import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import benchharness as bh
from benchharness.hyperparameters.config import read_config
from benchharness.hyperparameters.merging import expand, flatten, merge
from tests.support import hparams


@bh.registry.models.register("suggests_decay", suggests={"opt_hparams.weight_decay": 0.1})
def suggests_decay(data, *, width=3, ratio=None, sizes: list[int] = (1, 2)):
    return bh.registry.models.get("fully_connected")(data, hid_sizes=(width,))


@bh.registry.initializers.register("claims_hid_sizes")
def claims_hid_sizes(params, context, *, hid_sizes: tuple[int, ...] = ()):
    return params


def from_file(tmp_path, content, name="recipe.json", **keywords):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return bh.build_hparams(hparam_file=tmp_path / name, **keywords)


def test_later_layers_win(tmp_path):
    assert hparams(model="simple_cnn").lr_hparams.base_lr == 0.001
    recipe = json.dumps({"model": "simple_cnn", "batch_size": 4, "rng_seed": 5, "loss": "x"})
    overrides = '{"batch_size": 8, "loss": "y"}'
    hps = from_file(tmp_path, recipe, hparam_overrides=overrides, loss="mean_squared_error")
    assert (hps.model, hps.lr_hparams.base_lr, hps.rng_seed) == ("simple_cnn", 0.001, 5)
    assert (hps.batch_size, hps.loss) == (8, "mean_squared_error")


def test_nested_keys_merge_unless_another_optimizer_or_schedule_is_chosen(tmp_path):
    recipe = json.dumps(
        {
            "opt_hparams": {"momentum": 0.5},
            "lr_hparams": {"schedule": "polynomial", "power": 2, "base_lr": 0.3},
        }
    )
    same = from_file(tmp_path, recipe, hparam_overrides={"opt_hparams.weight_decay": 0.1})
    assert (same.opt_hparams.momentum, same.lr_hparams.power) == (0.5, 2)
    overrides = {"optimizer": "nesterov", "lr_hparams.schedule": "mlperf_polynomial"}
    other = from_file(tmp_path, recipe.replace("2", "3"), hparam_overrides=overrides)
    assert (other.opt_hparams.momentum, other.lr_hparams.power) == (0.9, 2)
    assert other.lr_hparams.base_lr == 0.3


def test_the_users_decay_replaces_a_suggested_one():
    assert hparams().l2_decay_factor == 5e-4
    assert hparams(opt_hparams={"weight_decay": 0.1}).l2_decay_factor is None
    assert hparams(model="suggests_decay").opt_hparams.weight_decay == 0.1
    assert hparams(model="suggests_decay", l2_decay_factor=0.1).opt_hparams.weight_decay == 0


def test_numbers_for_a_default_of_none_and_from_yaml_are_floats(tmp_path):
    text = "model: suggests_decay\nratio: 1e-3\ngrad_clip: 1\nlr_hparams: {base_lr: 1e-3}"
    hps = from_file(tmp_path, text, "recipe.yaml")
    assert repr([hps.ratio, hps.grad_clip, hps.lr_hparams.base_lr]) == "[0.001, 1.0, 0.001]"


def test_a_component_gets_only_its_own_hparams_with_lists_as_tuples():
    config = read_config(hparams(model="suggests_decay", sizes=[4, 5]))
    assert config.model.hparams == {"width": 3, "ratio": None, "sizes": (4, 5)}


def test_the_config_is_locked_and_rebuilds_from_its_own_json(tmp_path):
    hps = hparams(optimizer="adam", lr_hparams={"schedule": "cosine_warmup", "warmup_steps": "5%"})
    with pytest.raises(AttributeError):
        hps.batchsize = 3
    assert from_file(tmp_path, hps.to_json()) == hps


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer": "adam", "opt_hparams.beta_1": 0.5}, "beta_1 .* of adam. Did you mean beta1"),
        ({"momentum": 0.5}, "Did you mean opt_hparams.momentum"),
        ({"opt_hparams.sam_rho": 0.5}, "Did you mean sam_rho"),
        ({"hid_size": [3]}, "Did you mean hid_sizes"),
        ({"num_filters": [3]}, "num_filters is not an hparam of fully_connected"),
        ({"gradient_clipping": 1}, "Use grad_clip"),
        ({"use_shallue_label_smoothing": True}, "Use label_smoothing"),
        ({"model": "resnett"}, "Did you mean resnet"),
        ({"optimizer": ["adam"]}, "optimizer must be text"),
        ({"opt_hparams": 3}, "opt_hparams must be a mapping"),
        ({"lr_hparams": None}, "lr_hparams must be a mapping"),
        ({"batch_size": 0}, "batch_size must be above 0"),
        ({"batch_size": 1.5}, "batch_size must be a whole number"),
        ({"batch_size": True}, "batch_size must be a whole number"),
        ({"hid_sizes": [3, "a"]}, r"hid_sizes\[1\] must be a whole number"),
        ({"grad_clip": float("nan")}, "grad_clip must be a finite number"),
        ({"teacher_checkpoint": "~no such user/x"}, "teacher_checkpoint is not a usable path"),
        ({"teacher_checkpoint": "a\0"}, "teacher_checkpoint is not a usable path"),
        ({"teacher_checkpoint": "a" * 5000}, "teacher_checkpoint is not a usable path"),
        ({"model_dtype": "bfloat"}, "Did you mean bfloat16"),
        ({"total_accumulated_batch_size": 200}, "multiple of batch_size"),
        ({"l2_decay_factor": 1, "opt_hparams.weight_decay": 1}, "both set"),
        ({"lr_hparams.schedule": "cosine_warmup"}, "needs a value for lr_hparams.warmup_steps"),
        ({"initializer": "claims_hid_sizes"}, "both declare the hparam hid_sizes"),
        ({"opt_hparams.momentum": 0.1, "opt_hparams": {"momentum": 0.2}}, "momentum twice"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(bh.InputError, match=message):
        hparams(**overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = '{\r\n\t"description": "café",\r\n\t"batch_size": 64.0\r\n}\r\n\r\n'
    assert from_file(tmp_path, text.encode(encoding)) == hparams(batch_size=64)


def test_yaml_has_no_octal_numbers_and_no_dates(tmp_path):
    text = "batch_size: 0100\nrng_seed: 09\nfrozen_params: [2026-01-31]"
    hps = from_file(tmp_path, text, "recipe.yaml")
    assert (hps.batch_size, hps.rng_seed, hps.frozen_params) == (100, 9, ("2026-01-31",))


def test_a_choice_among_whole_numbers_may_have_a_point():
    assert repr(hparams(model="resnet", num_layers=50.0).num_layers) == "50"


def test_unsigned_activations_without_bits_are_pointed_out(recwarn):
    bh.build_hparams(hparam_file="resnet50_w8a8")
    assert not recwarn
    with pytest.warns(UserWarning, match="quantization.unsigned has no effect"):
        hparams(quantization={"weight_bits": 4, "unsigned": ["*"]})


ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{', '.join([f'*a{i}'] * 9)}]}}\n" for i in range(12)
)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"batch_size": 1,\n "x": }', "a.json is not valid JSON.*line 2"),
        ("a.json", '{"batch_size": 1, "batch_size": 2}', "'batch_size' twice"),
        ("a.json", "[1]", "must be a mapping"),
        ("a.json", "[" * 100_000, "nested more than"),
        ("a.json", b"\x00\x01\xff", "line 1 has a NUL byte"),
        ("a.yaml", "batch_size: 1\nbatch_size: 2", "'batch_size' twice"),
        ("a.yaml", "a: &a [*a]", "nested more than"),
        ("a.yaml", "a: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yaml", ALIAS_BOMB, "aliases included"),
        ("a.json", "\n", "a.json is empty"),
        ("a.json", '{"hid_sizes": [1, 2,\n]}', "Remove the comma"),
        ("a.json", '{"batch_size": 1, // small\n}', "JSON has no comments"),
        ("a.json", "{\u201cbatch_size\u201d: 1}", "straight double quotes"),
        ("a.json", '{"ema_warmup": True}', "Write true"),
        ("a.yaml", "```yaml\nbatch_size: 1\n```", "Remove the code fence"),
        ("a.yaml", "batch_size:\xa01\nrng_seed: 2", "line 2.* no-break spaces"),
        ("a.yaml", "opt_hparams:\n\xa0\xa0momentum: 0", "no-break spaces"),
        ("a.yaml", "opt_hparams:\n\tmomentum: 0", "line 2.* not tabs"),
        ("a.yaml", "ema_warmup: !!bool perhaps", "does not suit its !!tag"),
        ("a.yaml", "batch_size: 0x" + "f" * 5000, "line 1 is too long"),
    ],
    ids=range(20),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(bh.InputError, match=message):
        from_file(tmp_path, content, name)


KEYS = st.sampled_from("abc")
VALUES = st.recursive(st.integers(), lambda inner: st.dictionaries(KEYS, inner), max_leaves=8)
LAYERS = st.dictionaries(KEYS, VALUES)


@settings(derandomize=True, database=None, deadline=None)
@given(LAYERS, LAYERS)
def test_merging_keeps_all_of_the_later_layer_and_changes_neither(earlier, later):
    copies = copy.deepcopy((earlier, later))
    merged = flatten(merge(earlier, later))
    assert all(merged[key] == value for key, value in flatten(later).items() if value != {})
    assert all(
        value in (flatten(earlier).get(k), flatten(later).get(k)) for k, value in merged.items()
    )
    assert expand(flatten(later), "a layer") == later
    assert (earlier, later) == copies
