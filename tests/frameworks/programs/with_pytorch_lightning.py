"""The program of `with_lightning.py`, under the package's older name."""

from pathlib import Path

import pytorch_lightning  # noqa: F401

source = Path(__file__).with_name("with_lightning.py").read_text()
source = source.replace("import lightning\n", "import pytorch_lightning as lightning\n")
exec(source.replace("from lightning.pytorch", "from pytorch_lightning"))
