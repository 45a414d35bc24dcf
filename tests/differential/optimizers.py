"""A case's optimizer and scheduler."""

from functools import partial

from torch import optim

# With so large an epsilon, rounding noise in a gradient of zero stays small, and a wrongly scaled gradient shows.
ADAPTIVE = {"lr": 0.02, "eps": 0.03}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.2),
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9),
    "dampened": partial(optim.SGD, lr=0.1, momentum=0.8, dampening=0.3, foreach=True),
    "adamw": partial(optim.AdamW, **ADAPTIVE),
    "adamw_foreach": partial(optim.AdamW, **ADAPTIVE, foreach=True),
    "amsgrad": partial(optim.Adam, **ADAPTIVE, amsgrad=True),
    "nadam": partial(optim.NAdam, **ADAPTIVE),
    "adagrad": partial(optim.Adagrad, lr=0.05, eps=0.03, lr_decay=0.1, initial_accumulator_value=0.01),
    "rmsprop": partial(optim.RMSprop, lr=0.005, eps=0.03, alpha=0.9, momentum=0.5),
}
GROUPS = ["one_group", "trainable_only", "by_shape", "by_module", "without_neck"]
SCHEDULERS = {
    "step_lr": partial(optim.lr_scheduler.StepLR, step_size=1, gamma=0.7),
    "warmup": partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: min(1, (step + 1) / 3)),
}


def make_optimizer(case, model):
    named = dict(model.named_parameters())
    if case.groups == "trainable_only":
        named = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    if case.groups == "without_neck":
        named = {name: parameter for name, parameter in named.items() if not name.startswith("neck.")}
    members = {}
    for name, parameter in named.items():
        key = {"by_shape": parameter.ndim == 2, "by_module": name.partition(".")[0]}.get(case.groups)
        members.setdefault(key, []).append(parameter)
    make, decay = OPTIMIZERS[case.optimizer], 0.1 * case.weight_decay
    groups = [
        {"params": parameters, "lr": make.keywords["lr"] / (1 + number / 4), "weight_decay": decay / (1 + number)}
        for number, parameters in enumerate(members.values())
    ]
    return make(groups)


def make_scheduler(case, optimizer):
    return SCHEDULERS[case.scheduler](optimizer) if case.scheduler else None
