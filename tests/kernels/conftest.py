import jax
import pytest

from tests.kernels.interpreter import use_interpreter


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def dtype(request, monkeypatch):
    """Runs a test in the interpreter, which has no bfloat16 arithmetic, and on a GPU."""
    if request.param == "gpu":
        assert jax.default_backend() == "gpu"
        return "bfloat16"
    use_interpreter(monkeypatch)
    return "float32"
