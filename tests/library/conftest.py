from engine.conftest import quick_model, tiny

__all__ = ["quick_model", "tiny"]
