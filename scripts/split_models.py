"""Real models that must be split, against eager: `python -m scripts.split_models`.

It needs torchvision and lightning.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .causal_models import shrunk
from .stories import Story, command_for


def _detector(name: str) -> Story:
    from torchvision.models import detection

    settings = {"weights": None, "weights_backbone": None, "min_size": 128, "max_size": 128, "num_classes": 3}
    thresholds = {"score_thresh": 0.0} if "retina" in name else {"box_score_thresh": 0.0}
    images = torch.rand(3, 1, 3, 128, 128)
    model = getattr(detection, name)(**settings, **thresholds).eval()
    # Boxes with almost equal scores may swap places, so the scores alone are compared.
    return model, torch.no_grad()(lambda module: [module([*batch])[0]["scores"][:20] for batch in images])


def _jetmoe() -> Story:
    model, arguments = shrunk("jetmoe")
    return model, torch.no_grad()(lambda module: [module(**arguments).logits for _ in range(3)])


def _lightning() -> Story:
    import lightning

    class Logging(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))

        def forward(self, x: torch.Tensor) -> Any:
            y = self.body(x)
            self.log("mean", y.mean(), batch_size=len(x))
            return y

        def training_step(self, batch: torch.Tensor, index: int) -> Any:
            return (self(batch) - 1).square().mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(module: Any) -> Any:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=4))
        return trainer.callback_metrics, module.state_dict()

    rows: Any = torch.randn(24, 8)
    return Logging(), fit


STORIES: dict[str, Callable[[], Story]] = {
    "jetmoe": _jetmoe,
    "lightning": _lightning,
    "faster-rcnn": lambda: _detector("fasterrcnn_resnet50_fpn"),
    "retinanet": lambda: _detector("retinanet_resnet50_fpn"),
}


if __name__ == "__main__":
    command_for(STORIES)()
