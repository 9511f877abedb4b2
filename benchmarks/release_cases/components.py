"""Optimizers, initializers, synthetic data and plugins."""

from pathlib import Path

from release_cases.adding import DIGITS, MLP, add_trial
from tests.datasets import written_data as data

OPTIMIZERS = """adabelief adafactor adagrad adam ademamix distributed_shampoo fromage kitchen_sink
lamb lars lion momentum muon nadamw nesterov prodigy rmsprop schedule_free_adamw schedule_free_sgd
sgd soap"""
for name in OPTIMIZERS.split():
    # Two hidden layers, since Muon leaves the head to AdamW.
    add_trial(f"optimizer-{name}", DIGITS | {"optimizer": name, "hid_sizes": [8, 8]})
for name in ("kl_shampoo", "kron", "mars", "normuon", "scion"):
    add_trial(
        f"optimizer-{name}", DIGITS | {"optimizer": name, "hid_sizes": [8, 8]}, since="a7ac7bf"
    )
WHOLE_SOAP = {"optimizer": "soap", "opt_hparams": {"variant": "paper", "block_size": 4}}
add_trial("optimizer-soap_paper", DIGITS | WHOLE_SOAP, since="a7ac7bf")

for name, hparams in {
    "lsuv": {},
    "meta_init": {"meta_steps": 3},
    "noop": {},
    "orthogonal": {},
    "sparse_init": {"non_zero_connection_weights": 3},
    "variance_scaling": {},
}.items():
    chosen = DIGITS | {"initializer": name} | hparams
    add_trial(f"initializer-{name}", chosen)
    add_trial(f"initializer-{name}-from_step_0", chosen, has_checkpoint=False)

add_trial("synthetic-fake", MLP | {"dataset": "fake", "input_shape": [4, 4, 1]})
add_trial("synthetic-nqm_noise", {"model": "nqm", "dataset": "nqm_noise"})

PLUGIN = b"""
import flax.linen as nn
import benchharness as bh

@bh.registry.models.register("own_linear")
def own_linear(spec):
    return Linear(spec.num_outputs)

class Linear(nn.Module):
    width: int

    @nn.compact
    def __call__(self, inputs, train):
        return nn.Dense(self.width)(inputs.reshape(len(inputs), -1))
"""
add_trial(
    "plugin-model",
    {"model": "own_linear"},
    lambda folder: data.write(folder / "own_linear.py", PLUGIN),
    plugin="own_linear",
)

MISJUDGED = b"""
import flax.linen as nn
import benchharness as bh

class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.tanh(nn.DenseGeneral((2, 8), name="q_proj")(x)).sum(-2), None

class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(8, name="patch_embed")(x.reshape(len(x), -1))
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return nn.Dense(10, name="lm_head")(layers(name="layers")(x, None)[0])

@bh.registry.models.register("NAME")
def scanned(spec):
    return Scanned()
"""
# A model whose tensors are misjudged by their names. Adam reads no roles.
for name, hparams in {
    "muon": {"optimizer": "muon", "adaptive_grad_clip": 0.01},
    "adam": {"optimizer": "adam", "l2_decay_factor": 0.01},
    "lamb": {"optimizer": "lamb", "l2_decay_factor": 0.01},
    "orthogonal": {"initializer": "orthogonal"},
}.items():
    module = f"misjudged_{name}"
    source = MISJUDGED.replace(b"NAME", module.encode())
    add_trial(
        f"roles-{name}",
        {"model": module} | hparams,
        lambda to, module=module, source=source: data.write(to / f"{module}.py", source),
        faults={} if name == "adam" else {"395100f": "guessed from its name"},
        plugin=module,
    )
add_trial(
    "precision-bfloat16",
    DIGITS | {"model_dtype": "bfloat16", "batch_size": 512},
    faults={"395100f": "16 bits"},
)


def write_importing_plugin(folder: Path) -> None:
    head, _, layers = PLUGIN.replace(b"own_linear", b"own_parts").partition(b"class Linear")
    data.write(folder / "own_parts.py", head + b"from own_layers import Linear\n")
    data.write(folder / "own_layers.py", b"import flax.linen as nn\nclass Linear" + layers)


add_trial("plugin-importing", {"model": "own_parts"}, write_importing_plugin, plugin="own_parts")
