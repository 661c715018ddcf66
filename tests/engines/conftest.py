import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def log():
    """The levels and texts of what the vLLM plugin logs."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("vllm.gemm8")
    handler.emit = lambda record: lines.append((record.levelno, record.getMessage()))
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)
