import signal
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch

from examples.lightning_resume import train

KILLED_IN_EPOCH_4 = """
import os, signal, sys, lightning
from examples.lightning_resume import train

class Kill(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 4:
            os.kill(os.getpid(), signal.SIGKILL)

train(sys.argv[1], callbacks=[Kill()])
"""


class Epochs(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_epoch_start(self, trainer, module):
        self.seen.append(trainer.current_epoch)


@pytest.mark.slow
def test_killed_and_with_its_newest_checkpoint_cut_it_ends_with_the_same_weights(tmp_path):
    straight, folder = train(tmp_path / "straight"), tmp_path / "disturbed"
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_EPOCH_4, folder], capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    Path(max(folder.glob("checkpoint_*")), "last.ckpt").write_bytes(b"cut")
    resumed = train(folder, callbacks=[epochs := Epochs()])
    assert epochs.seen == [3, 4, 5]
    assert all(map(torch.equal, resumed.parameters(), straight.parameters()))
    finished = train(folder, callbacks=[epochs := Epochs()])
    assert epochs.seen == [] and all(map(torch.equal, finished.parameters(), straight.parameters()))
