"""Small PyTorch models of well-known architectures, with random weights. Each gives a module and its inputs."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

_ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


class _FirstOutput(nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _transformer(config, attention=None, **inputs):
    return _FirstOutput(hf.AutoModel.from_config(config, attn_implementation=attention), list(inputs)), tuple(
        inputs.values()
    )


def _tokens(length=7):
    return torch.randint(3, 50, (2, length))


def _padding_mask():
    return torch.tensor([[1] * 7, [1] * 5 + [0] * 2])


def vit():
    return _transformer(hf.ViTConfig(image_size=32, patch_size=8, **_ENCODER), pixel_values=torch.randn(2, 3, 32, 32))


def swin():
    config = hf.SwinConfig(image_size=32, patch_size=2, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=4)
    return _transformer(config, "eager", pixel_values=torch.randn(2, 3, 32, 32))


def convnext():
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 2], layer_scale_init_value=0.5)
    return _transformer(config, pixel_values=torch.randn(2, 3, 32, 32))


def mobilenet():
    module, inputs = _transformer(hf.MobileNetV2Config(depth_multiplier=0.25), pixel_values=torch.randn(2, 3, 64, 64))
    del module.model.layer[5:]  # Random layers magnify rounding, so a few blocks of each kind must do.
    module.model.conv_1x1 = nn.Identity()
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    module.train()(*inputs)  # With untrained statistics the signal would die out.
    return module, inputs


def whisper():
    stack = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = hf.WhisperConfig(vocab_size=50, d_model=16, max_source_positions=15, use_cache=False, **sizes, **tokens)
    return _transformer(
        config,
        input_features=torch.randn(2, 80, 30),
        decoder_input_ids=_tokens(),
        decoder_attention_mask=_padding_mask(),
    )


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
    return _transformer(hf.Wav2Vec2Config(**convolutions, **_ENCODER), input_values=torch.randn(2, 400))


def t5():
    config = hf.T5Config(vocab_size=50, d_model=16, d_kv=4, d_ff=24, num_layers=2, num_heads=2, use_cache=False)
    return _transformer(
        config, "eager", input_ids=_tokens(), attention_mask=_padding_mask(), decoder_input_ids=_tokens(5)
    )


def llama():
    config = hf.LlamaConfig(vocab_size=50, num_key_value_heads=2, use_cache=False, **_ENCODER)
    return _transformer(config, input_ids=_tokens(), attention_mask=_padding_mask())


class _Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.tags = nn.Embedding(50, 6), nn.Linear(5, 4)
        self.lstm = nn.LSTM(6, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(16, 5, batch_first=True)

    def forward(self, tokens):
        return self.tags(self.gru(self.lstm(self.embed(tokens))[0])[0]).log_softmax(-1)


def lstm():
    return _Tagger(), (_tokens(),)


class _UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1), nn.InstanceNorm2d(8), nn.PReLU(8))
        self.bottom = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.Hardswish())
        self.up = nn.ConvTranspose2d(16, 8, 3, stride=2, padding=1, output_padding=1)
        self.head = nn.Sequential(nn.Conv2d(16, 8, 1), nn.PixelShuffle(2), nn.Upsample(scale_factor=2), nn.Sigmoid())

    def forward(self, image):
        middle = self.middle(top := self.top(image))
        risen = functional.interpolate(self.bottom(middle), size=middle.shape[2:], mode="bilinear")
        return self.head(torch.cat((top, self.up(torch.cat((middle, risen), 1))), 1))


def unet():
    return _UNet(), (torch.randn(2, 3, 20, 28),)


def built(name):
    """No two parameters are equal, since the exporters would merge those into one."""
    torch.manual_seed(0)
    module, inputs = globals()[name]()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return module.eval(), inputs
