"""Small folders in the layouts of LibriSpeech and fastMRI, and models that suit them."""

import h5py
import numpy as np
import soundfile

from tests.datasets.written_data import write

TEXTS = ["A BAD CAB", "DAD", "ADD A CAB", "BAD DAD", "A DAB", "CAB"]

_SPEECH = {"dataset": "librispeech", "tokenizer": "characters", "max_clip_seconds": 0.6}
_SPEECH |= {"max_transcript_length": 10, "width": 8, "num_layers": 1, "batch_norm_momentum": 0.8}
TINY = {
    "conformer": _SPEECH | {"num_heads": 2, "mlp_dim": 8, "subsample_channels": 2},
    "deepspeech": _SPEECH | {"num_dense_layers": 1, "subsample_channels": 2},
    "unet": {"dataset": "fastmri", "image_size": 16, "num_filters": 2, "num_levels": 1},
}
"""The hparams of tiny models for these folders."""


def spoken(text):
    """A tone of 60 ms for each character."""
    time = np.arange(960) / 16_000
    tones = np.concatenate([np.sin(2 * np.pi * 400 * (1 + ord(c) % 8) * time) for c in text])
    noise = np.random.default_rng(len(text)).normal(0, 30, len(tones))
    return (8000 * tones + noise).astype(np.int16)


def write_chapter(root, split, texts=TEXTS, speaker=19):
    folder = root / split / str(speaker) / "7"
    lines = (f"{speaker}-7-{n:04} {text}\n" for n, text in enumerate(texts))
    write(folder / f"{speaker}-7.trans.txt", "".join(lines).encode())
    for n, text in enumerate(texts):
        soundfile.write(folder / f"{speaker}-7-{n:04}.flac", spoken(text), 16_000)
    return folder


def write_librispeech(root):
    write_chapter(root, "train-clean-100")
    write_chapter(root, "dev-clean", TEXTS[:3])
    return root


def phantom(seed=0, shape=(3, 24, 28)):
    """Complex images of a noisy blob, on the tiny scale of fastMRI's."""
    rng = np.random.default_rng(seed)
    centres = rng.uniform(8, 16, (2, shape[0], 1, 1))
    distances = np.hypot(*(np.indices(shape)[1:] - centres))
    sizes = 20 * np.exp(-((distances / 8) ** 2)) + rng.random(shape)
    return 1e-5 * sizes * np.exp(1j * np.linspace(0, 1, shape[2]))


def write_volume(path, images, **replaced):
    """Targets lack the outer rows and columns, as fastMRI's do. None leaves an entry out."""
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho"), (1, 2))
    target = abs(images[:, 2:-2, 2:-2]).astype(np.float32)
    entries = {"kspace": kspace.astype(np.complex64), "reconstruction_esc": target}
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in (entries | {"max": target.max()} | replaced).items():
            if value is not None:
                (file.attrs if name == "max" else file)[name] = value
    return path


def write_fastmri(root):
    for seed, name in enumerate(["train/a", "train/b", "val/c"]):
        write_volume(root / f"singlecoil_{name}.h5", phantom(seed))
    return root
