"""ResNet-50 in batches that keep the card busy: a step of training, and inference."""

import torch
import torchvision
from passes import serve_passes

torch.manual_seed(0)
with torch.device("cuda"):
    model = torchvision.models.resnet50()
    images, labels = torch.randn(32, 3, 224, 224), torch.randint(1000, (32,))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


def train() -> None:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model.train()(images), labels).backward()
    optimizer.step()
    torch.cuda.synchronize()


@torch.no_grad()
def infer() -> None:
    model.eval()(images)
    torch.cuda.synchronize()


serve_passes(train, infer)
