import re

import pytest

from benchharness import registry
from benchharness.cli import app

FAULTY = """
import itertools
import jax, jax.numpy as jnp, optax
import benchharness as bh

traces = itertools.count(1)

def register(name, direction, next_state=lambda state: state + 1):
    @bh.registry.optimizers.register(name)
    def optimizer(rate):
        def update(grads, state, params=None):
            return jax.tree.map(lambda g: -rate * direction(g, rate), grads), next_state(state)
        return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.int32), update)

register("branches", lambda g, rate: g if rate > 0 else 0 * g)
register("indexes", lambda g, rate: g + 0 * g[0])
register("multiplies", lambda g, rate: g @ jnp.eye(4) + 0 * (g.T @ g).sum() if g.ndim else g)
register("drifts", lambda g, rate: g, lambda state: state + 0.5)
register("grows", lambda g, rate: g, lambda state: jnp.append(state, 1))
register("normalizes", lambda g, rate: g / jnp.abs(g).max())
register("divides", lambda g, rate: jnp.minimum(rate, 0.5) * g / rate)
register("counts", lambda g, rate: g * (1 + 1 / next(traces)))
register("ascends", lambda g, rate: -g)
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    path = tmp_path_factory.mktemp("check") / "faulty.py"
    path.write_text(FAULTY)
    registry.optimizers.names()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry.optimizers, "_components", dict(registry.optimizers._components))
        yield path


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("branches", r"compiles: TracerBoolConversionError.*always traced.*faulty.py, line 15"),
        ("indexes", r"takes scalars: IndexError.*faulty.py, line 16"),
        ("multiplies", r"takes 4-D kernels"),
        ("drifts", r"keeps its shapes and dtypes: .* should be int32\[\], but is float32\[\]"),
        ("grows", r"keeps its shapes and dtypes: .* but is int32\[2\]"),
        ("normalizes", r"survives zero gradients: NaN"),
        ("divides", r"survives a rate of 0: NaN"),
        ("counts", r"resumes exactly"),
        ("ascends", r"descends on a quadratic: .*sign"),
    ],
)
def test_each_fault_fails_its_own_check_and_no_other(plugin, capsys, name, failure):
    assert app.run(["check", f"--optimizer={name}", f"--plugin={plugin}"]) == 1
    (failed,) = re.findall("^FAIL  (.*)", capsys.readouterr().out, re.MULTILINE)
    assert re.match(failure, failed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distributed_shampoo", "prodigy", "schedule_free_adamw"])
@pytest.mark.sampled("prodigy")
def test_a_sound_optimizer_passes_every_check(capsys, name):
    overrides = '--hparam_overrides={"opt_hparams.weight_decay": 0.01}'
    assert app.run(["check", f"--optimizer={name}", overrides]) == 0
    assert [line[:2] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 9


@pytest.mark.parametrize(
    ("flags", "message"), [([], "--optimizer is missing"), (["--optimizer=adm"], "mean adam")]
)
def test_a_missing_or_unknown_name_is_bad_input(capsys, flags, message):
    assert app.run(["check", *flags]) == 2
    assert message in capsys.readouterr().err
