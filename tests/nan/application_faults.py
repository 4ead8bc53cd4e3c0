"""Faults from many kinds of application, such as a VAE, a GAN, segmentation, detection and PPO."""

import math

import torch
import torch.nn.functional as F
from nan_faults import ORDER, SAMPLES, collect_into, features, labels, mlp, spoiled
from torch import nn

FAULTS = {}
fault = collect_into(FAULTS)


@fault("exp", "overflowed")
def log_variance_of_a_vae():
    model = nn.ModuleDict({"encoder": mlp(8), "decoder": nn.Linear(4, 6)})

    def loss(x):
        mean, log_variance = model.encoder(x).chunk(2, -1)
        deviation = (0.5 * log_variance.abs()).exp()  # origin: log_variance_of_a_vae
        code = mean + deviation * torch.randn_like(deviation)
        return F.mse_loss(model.decoder(code), x) + (deviation.square() - log_variance).mean()

    return model, (spoiled(features(), 5e3),), loss


@fault("div", "divided by 0")
def dice_of_an_empty_mask():
    model = nn.Conv2d(1, 1, 3, padding=1)

    def loss(image, mask):
        overlap = (model(image).sigmoid() * mask).sum((1, 2, 3))
        recall = overlap / mask.sum((1, 2, 3))  # origin: dice_of_an_empty_mask
        return 1 - recall.mean()

    return model, (features(1, 6, 6), spoiled(labels(2, 1, 6, 6).float(), 0)), loss


@fault("div", "divided by 0")
def normalizing_a_zero_vector():
    model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.ReLU(), nn.Linear(16, 5, bias=False))

    def loss(x, y):
        embedding = model(x)
        embedding = embedding / embedding.norm(dim=-1, keepdim=True)  # origin: normalizing_a_zero_vector
        return F.cross_entropy(embedding @ embedding.T / 0.07, torch.arange(len(y), device=y.device))

    return model, (spoiled(features(), 0), labels()), loss


@fault("acos", "between -1 and 1")
def angle_of_arcface():
    model = mlp()

    def loss(x, y, error):
        cosine = model(x).tanh() * 0.5 + error
        angle = torch.acos(cosine)  # origin: angle_of_arcface
        return F.cross_entropy(30 * torch.cos(angle + 0.5 * F.one_hot(y, 4)), y)

    return model, (features(), labels(), spoiled(torch.zeros(SAMPLES, 1), 1.6)), loss


@fault("log", "which got 0")
def saturated_discriminator():
    model = mlp(1)

    def loss(real, fake):
        on_real = model(real).sigmoid()
        on_fake = model(fake).abs().sigmoid()
        first = torch.log(on_real).mean()
        second = torch.log(1 - on_fake).mean()  # origin: saturated_discriminator
        return -(first + second)

    return model, (features(), spoiled(features(), 1e3)), loss


@fault("sqrt", "negative number")
def variance_below_zero():
    model = mlp()

    def loss(x, noise_floor):
        variance = model(x).square().mean(-1) + 1
        deviation = torch.sqrt(variance - noise_floor)  # origin: variance_below_zero
        return deviation.mean()

    return model, (features(), spoiled(torch.zeros(SAMPLES), 50)), loss


@fault("mean", "empty tensor", sample=None)
def no_positive_anchor():
    model = mlp()
    positive = torch.ones(SAMPLES, dtype=torch.bool)
    positive[ORDER[16:24]] = False

    def loss(x, y, is_positive):
        output = model(x)
        boxes = output[is_positive].abs().mean()  # origin: no_positive_anchor
        return F.cross_entropy(output, y) + 5 * boxes

    return model, (features(), labels(), positive), loss


@fault("pow", "negative number")
def focal_loss_on_logits():
    model = mlp(1)

    def loss(x, boost):
        p = model(x).sigmoid() * boost
        weight = (1 - p) ** 1.5  # origin: focal_loss_on_logits
        return (weight * -p.log()).mean()

    return model, (features(), spoiled(torch.ones(SAMPLES, 1), 9)), loss


@fault("sub", "came in with the data")
def missing_value_in_an_l1_target():
    model = mlp()

    def loss(x, target):
        return F.l1_loss(model(x), target)  # origin: missing_value_in_an_l1_target

    return model, (features(), spoiled(features(4), math.nan, 1)), loss


@fault("addmm", "already in the input of addmm, which has no graph", "0", sample_is_fact=False)
def infinite_log_spectrogram():
    model = mlp()

    def loss(power, y):
        logits = model(power.log())  # origin: infinite_log_spectrogram
        return F.cross_entropy(logits, y)

    return model, (spoiled(features().abs(), 0, 3), labels()), loss


@fault("add", "masked a whole row")
def additive_mask():
    model = nn.ModuleDict({"query": nn.Linear(6, 6), "key": nn.Linear(6, 6), "head": nn.Linear(6, 4)})

    def loss(x, lengths, y):
        mask = torch.zeros(len(x), 1, 5, device=x.device)
        mask[torch.arange(5, device=x.device) >= lengths[:, None, None]] = -math.inf
        scores = torch.einsum("bqd,bkd->bqk", model.query(x), model.key(x)) * 0.4
        scores = scores + mask  # origin: additive_mask
        return F.cross_entropy(model.head((F.dropout(scores.softmax(-1), 0.1) @ x).mean(1)), y)

    return model, (features(5, 6), spoiled(labels(5) + 1, 0), labels()), loss


@fault("masked_fill", "filled in an infinity")
def entropy_of_masked_actions():
    model = mlp()

    def loss(state, illegal):
        logits = model(state).masked_fill(illegal, -math.inf)  # origin: entropy_of_masked_actions
        logs = logits.log_softmax(-1)
        return (logs.exp() * logs).sum(-1).mean()

    return model, (features(), spoiled(torch.zeros(SAMPLES, 4, dtype=torch.bool), True, 2)), loss


@fault("masked_fill", "filled in an infinity", sample=None)
def label_of_a_masked_class():
    model = mlp()

    def loss(x, y):
        unseen = torch.tensor([False, False, False, True], device=x.device)
        logits = model(x).masked_fill(unseen, -math.inf)  # origin: label_of_a_masked_class
        return F.cross_entropy(logits, y)

    return model, (features(), spoiled(labels(3), 3)), loss


@fault("div", "divided by 0")
def mean_pooling_of_an_empty_text():
    model = nn.ModuleDict({"embedding": nn.Embedding(30, 6), "rnn": nn.GRU(6, 6, batch_first=True), "head": mlp()})

    def loss(ids, y):
        mask = (ids != 0).unsqueeze(-1)
        states, _ = model.rnn(model.embedding(ids))
        pooled = (states * mask).sum(1) / mask.sum(1)  # origin: mean_pooling_of_an_empty_text
        return F.cross_entropy(model.head(pooled), y)

    return model, (spoiled(labels(29, 5) + 1, 0), labels()), loss


@fault("log", "negative number")
def predicted_variance():
    model = mlp(2)

    def loss(x, target, floor):
        mean, raw = model(x).unbind(-1)
        variance = raw + floor
        squares = (target - mean) ** 2 / variance
        logs = variance.log()  # origin: predicted_variance
        return 0.5 * (squares + logs).mean()

    return model, (features(), torch.randn(SAMPLES), spoiled(torch.full((SAMPLES,), 9.0), -9)), loss


@fault("exp", "overflowed")
def probability_ratio_of_ppo():
    model = mlp()

    def loss(state, action, old_log_probability, advantage):
        new = torch.distributions.Categorical(logits=model(state), validate_args=False).log_prob(action)
        ratio = torch.exp(new - old_log_probability)  # origin: probability_ratio_of_ppo
        return -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()

    return model, (features(), labels(), spoiled(-torch.ones(SAMPLES), -200), -torch.rand(SAMPLES)), loss


@fault("std", "single value", sample=None)
def deviation_of_one_advantage():
    model = mlp(1)
    valid = torch.ones(SAMPLES, dtype=torch.bool)
    valid[ORDER[17:24]] = False

    def loss(x, is_valid):
        values = model(x)[is_valid]
        spread = values.std()  # origin: deviation_of_one_advantage
        return ((values - values.mean()) / (spread + 1e-8)).abs().mean()

    return model, (features(), valid), loss


@fault("bmm", "overflowed float16", scale=4.0)
def attention_scores_in_float16():
    model = nn.ModuleDict({"query": nn.Linear(16, 16), "head": nn.Linear(16, 4)})

    def loss(x, y):
        with torch.autocast(x.device.type, torch.float16):
            query = model.query(x)
            scores = query @ query.transpose(1, 2)  # origin: attention_scores_in_float16
            return F.cross_entropy(model.head(((scores / 4).softmax(-1) @ query).mean(1)), y)

    return model, (spoiled(features(5, 16), 400), labels()), loss


@fault("pow", "overflowed float16")
def root_mean_square_in_float16():
    model = nn.Linear(6, 16).half()

    def loss(x):
        hidden = model(x.half())
        squares = hidden.pow(2)  # origin: root_mean_square_in_float16
        return squares.mean(-1).sqrt().float().mean()

    return model, (spoiled(features(), 900),), loss


@fault("log", "which got 0")
def width_of_a_box():
    model = mlp()

    def loss(x, flat):
        corners = model(x)
        width = ((corners[:, 2] - corners[:, 0]).abs() + 1) * flat
        encoded = torch.zeros_like(corners)
        encoded[:, 2] = torch.log(width / 16)  # origin: width_of_a_box
        return F.smooth_l1_loss(encoded, torch.ones_like(encoded))

    return model, (features(), spoiled(torch.ones(SAMPLES), 0)), loss


@fault("mse_loss", "does not clear its gradient", in_gradient=True)
def masked_after_the_loss():
    model = mlp()

    def loss(x, target):
        errors = F.mse_loss(model(x), target, reduction="none")  # origin: masked_after_the_loss
        return errors[~target.isnan()].mean()

    return model, (features(), spoiled(features(4), math.nan, 0)), loss


@fault("acos", "infinite at -1 and 1", in_gradient=True)
def geodesic_distance():
    model = mlp()

    def loss(x, gain):
        angle = (model(x) * gain).tanh().acos()  # origin: geodesic_distance
        return angle.mean()

    return model, (features(), spoiled(torch.ones(SAMPLES, 1), 1e4)), loss


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, temperature):
        ctx.save_for_backward(temperature)
        return x / temperature

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0], None


@fault("Gate.apply", sample_is_fact=False)
def custom_function():
    model = mlp()

    def loss(x, temperature, y):
        logits = Gate.apply(model(x), temperature)  # origin: custom_function
        return F.cross_entropy(logits, y)

    return model, (features(), spoiled(torch.ones(SAMPLES, 1), 0), labels()), loss


@fault("addmm", "a frozen layer's weight or output", "head", sample=None)
def damaged_frozen_trunk():
    model = nn.ModuleDict({"trunk": mlp().requires_grad_(False), "head": nn.Linear(4, 4)})
    model.trunk[2].weight[0, 0] = math.nan
    return model, (features(), labels()), lambda x, y: F.cross_entropy(model.head(model.trunk(x)), y)


@fault("log", "which got 0")
def kl_divergence_the_wrong_way():
    model = mlp()

    def loss(x, teacher):
        student = F.softmax(model(x) / 2, -1).log()  # origin: kl_divergence_the_wrong_way
        return F.kl_div(student, teacher.softmax(-1), reduction="batchmean")

    return model, (spoiled(features(), 1e4), features(4)), loss
