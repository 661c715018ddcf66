import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def log(monkeypatch):
    """The levels and texts of what the vLLM plugin logs. vLLM would remove a handler when it sets logging up."""
    lines, logger = [], logging.getLogger("vllm.gemm8")
    logger.setLevel(logging.INFO)
    monkeypatch.setattr(logger, "handle", lambda record: lines.append((record.levelno, record.getMessage())))
    return lines
