"""YAMNet as a lean command: `python yamnet.py MODEL.tflite FILE.wav THREADS`, for 16 kHz audio.

It imports no torch, streams the file, and prints the best class of each 0.48 s step.
"""

import sys
from collections.abc import Iterator

import numpy as np
import scipy.fft
import soundfile
from ai_edge_litert.interpreter import Interpreter
from numpy.lib.stride_tricks import sliding_window_view

FRAME, HOP, FFT, PATCH, STEP = 400, 160, 512, 96, 48
# So many frames stay in cache.
_FRAMES = 480


def mel_filters() -> np.ndarray:
    """64 triangles on HTK's scale, from 125 to 7,500 Hz: `(257, 64)`."""
    bins = np.log1p(np.linspace(0, 8000, FFT // 2 + 1) / 700)[:, None]
    centres, width = np.linspace(np.log1p(125 / 700), np.log1p(7500 / 700), 66, retstep=True)
    return (1 - np.abs(bins - centres[1:-1]) / width).clip(0).astype(np.float32)


def patches(path: str) -> Iterator[np.ndarray]:
    filters, window = mel_filters(), np.hanning(FRAME + 1)[:-1].astype(np.float32) / 2**15
    held, padded = np.zeros((0, 64), np.float32), np.zeros((_FRAMES, FFT), np.float32)
    for block in soundfile.blocks(path, (_FRAMES - 1) * HOP + FRAME, FRAME - HOP, dtype="int16"):
        if len(block) >= FRAME:
            frames = sliding_window_view(block.astype(np.float32), FRAME)[::HOP]
            np.multiply(frames, window, out=padded[: len(frames), :FRAME])
            magnitudes = np.abs(scipy.fft.rfft(padded[: len(frames)]))
            held = np.concatenate([held, np.log(magnitudes @ filters + 0.001)])
        while len(held) >= PATCH:
            yield held[None, :PATCH]
            held = held[STEP:]


if __name__ == "__main__":
    network = Interpreter(sys.argv[1], num_threads=int(sys.argv[3]))
    network.allocate_tensors()
    scores = network.get_output_details()[0]["index"]
    for patch in patches(sys.argv[2]):
        network.set_tensor(0, patch)
        network.invoke()
        print(network.get_tensor(scores).argmax())
