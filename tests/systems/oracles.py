"""Tying a vltk model's parameters to those of its counterpart in transformers."""

import torch


class Ties:
    """Pairs each of our parameters with theirs; a fused projection has several of theirs."""

    def __init__(self):
        self.pairs = {}

    def parameter(self, ours, *theirs, arrange=lambda tensor: tensor):
        self.pairs[ours] = theirs, arrange

    def module(self, ours, *theirs):
        for name, parameter in ours.named_parameters(recurse=False):
            self.parameter(parameter, *(getattr(module, name) for module in theirs))

    def layer(self, ours, qkv, out, first_norm, widen, narrow, second_norm):
        self.module(ours.attention.qkv, *qkv)
        self.module(ours.attention.out, out)
        self.module(ours.around_attention.norm, first_norm)
        self.module(ours.widen, widen)
        self.module(ours.narrow, narrow)
        self.module(ours.around_network.norm, second_norm)

    def bert_layer(self, ours, attention, intermediate, output):
        qkv = attention.self.query, attention.self.key, attention.self.value
        out = attention.output
        self.layer(ours, qkv, out.dense, out.LayerNorm, intermediate.dense, output.dense, output.LayerNorm)

    def bert_embedder(self, ours, theirs):
        self.module(ours.words, theirs.word_embeddings)
        self.module(ours.positions, theirs.position_embeddings)
        self.module(ours.segments, theirs.token_type_embeddings)
        self.module(ours.norm, theirs.LayerNorm)

    def transform(self, ours, theirs):
        self.module(ours.dense, theirs.dense)
        self.module(ours.norm, theirs.LayerNorm)

    def patch_projection(self, ours, convolution):
        self.parameter(ours.weight, convolution.weight, arrange=lambda w: w.permute(0, 2, 3, 1).flatten(1))
        if ours.bias is not None:
            self.parameter(ours.bias, convolution.bias)

    @torch.no_grad()
    def copy(self, their_model):
        """Stir their weights, so that no gain is one and no bias zero, and copy them to ours."""
        for parameter in their_model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for ours, (theirs, arrange) in self.pairs.items():
            ours.copy_(torch.cat([torch.atleast_1d(arrange(one)) for one in theirs]).view_as(ours))

    def assert_equal_gradients(self, our_model):
        for name, ours in our_model.named_parameters():
            theirs, arrange = self.pairs[ours]
            expected = torch.cat([torch.atleast_1d(arrange(one.grad)) for one in theirs]).view_as(ours)
            assert_close(ours.grad, expected, name)


def assert_close(ours, theirs, name=""):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0, msg=lambda problem: f"{name}: {problem}")


def as_images(patches, mean, deviation):
    """A stream of 3 x 3 patches of 4 pixels, as normalised [images, 3, 12, 12]."""
    pixels = patches.values.view(-1, 3, 3, 4, 4, 3).permute(0, 5, 1, 3, 2, 4).reshape(-1, 3, 12, 12) / 255
    return (pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(deviation)[:, None, None]
