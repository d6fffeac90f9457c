"""Real models from the frameworks' own layers. Each function returns one step to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Step = Callable[[], Any]
VOCABULARY = 1000


def _training(loss: Callable[[], Any], optimizer: Any, clear: Callable[[], None]) -> Step:
    def step() -> Any:
        clear()
        value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def torch_transformer(width: int = 256, length: int = 64) -> Step:
    import torch
    from torch import nn

    torch.manual_seed(0)
    body = nn.Transformer(width, 4, 2, 2, 4 * width, batch_first=True)
    embed, head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
    parameters = [*nn.ModuleList([body, embed, head]).parameters()]
    source, target, labels = torch.randint(VOCABULARY, (3, 8, length))
    labels[:, -3:] = -100
    mask = body.generate_square_subsequent_mask(length)

    def loss() -> Any:
        logits = head(body(embed(source), embed(target), tgt_mask=mask))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    optimizer = torch.optim.AdamW(parameters)
    return _training(loss, optimizer, optimizer.zero_grad)


def torch_convnet(width: int = 32, size: int = 64) -> Step:
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, width, 7, 2, 3), nn.BatchNorm2d(width), nn.ReLU(True), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(width, 2 * width, 3, 1, 1), nn.BatchNorm2d(2 * width), nn.ReLU()),
        *(nn.Conv2d(2 * width, 2 * width, 3, groups=2 * width), nn.Hardswish(), nn.AvgPool2d(2)),
        *(nn.Conv2d(2 * width, 4 * width, 1), nn.GroupNorm(4, 4 * width), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(4 * width, 10)),
    )
    images, labels = torch.randn(16, 3, size, size), torch.randint(10, (16,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    return _training(
        lambda: nn.functional.cross_entropy(model(images), labels), optimizer, optimizer.zero_grad
    )


def torch_decode(width: int = 1024, tokens: int = 4) -> Step:
    """A prompt, and then one token at a time, with the keys and values so far in a cache."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    embed, head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
    layers = [
        (
            *(nn.RMSNorm(width, 1e-5), nn.Linear(width, 3 * width), nn.Linear(width, width)),
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)),
        )
        for _ in range(2)
    ]
    prompt = torch.randint(VOCABULARY, (2, 8))

    @torch.no_grad()
    def step() -> Any:
        given, cache = prompt, [None] * len(layers)
        for _ in range(tokens):
            x = embed(given)
            for index, (norm, project, out, feed) in enumerate(layers):
                heads = project(norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
                past: Any = cache[index]
                cache[index] = both = heads[1:] if past is None else torch.cat([past, heads[1:]], 3)
                mixed = nn.functional.scaled_dot_product_attention(
                    heads[0], *both, is_causal=past is None
                )
                x = x + out(mixed.transpose(1, 2).flatten(2))
                x = x + feed(norm(x))
            given = head(x[:, -1]).argmax(-1, keepdim=True)
        return given

    return step


def paddle_transformer(width: int = 256, length: int = 64) -> Step:
    import paddle
    from paddle import nn

    paddle.seed(0)
    body = nn.Transformer(width, 4, 2, 2, 4 * width)
    embed, head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
    source, target, labels = paddle.randint(0, VOCABULARY, (3, 8, length))
    mask = body.generate_square_subsequent_mask(length)

    def loss() -> Any:
        logits = head(body(embed(source), embed(target), tgt_mask=mask))
        return nn.functional.cross_entropy(logits, labels)

    parameters = nn.LayerList([body, embed, head]).parameters()
    clip = nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(parameters=parameters, grad_clip=clip)
    return _training(loss, optimizer, optimizer.clear_grad)


def paddle_convnet(size: int = 64) -> Step:
    import paddle

    paddle.seed(0)
    model = paddle.vision.models.resnet18(num_classes=10)
    images, labels = paddle.randn([4, 3, size, size]), paddle.randint(0, 10, [4])
    optimizer = paddle.optimizer.Momentum(0.01, parameters=model.parameters(), weight_decay=1e-4)
    return _training(
        lambda: paddle.nn.functional.cross_entropy(model(images), labels),
        optimizer,
        optimizer.clear_grad,
    )


MODELS = {
    build.__name__: build
    for build in (
        torch_transformer,
        torch_convnet,
        torch_decode,
        paddle_transformer,
        paddle_convnet,
    )
}
