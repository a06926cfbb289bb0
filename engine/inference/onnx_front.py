"""The evaluation view as an ONNX graph, to stand in front of a model."""

import onnx

from cpns.pipelines.augment.policy import Policy

# Each turns `planes` [batch, 3, height, width] into `fitted` [batch, 3, size, size].
_STRETCH = """
    new_shape = Concat <axis = 0> (leading, size, size)
    fitted = {resize} (planes, , , new_shape)
"""
_CENTRE_CROP = """
    shorter = Constant <value_ints = [{shorter}]> ()
    axes = Constant <value_ints = [2, 3]> ()
    half = Constant <value_float = 0.5> ()
    sides = Shape <start = 2> (planes)
    least = ReduceMin (sides)
    stretched = Mul (sides, shorter)
    new_sides = Div (stretched, least)
    new_shape = Concat <axis = 0> (leading, new_sides)
    resized = {resize} (planes, , , new_shape)
    margins = Sub (new_sides, size)
    real_margins = Cast <to = 1> (margins)
    halves = Mul (real_margins, half)
    rounded = Round (halves)
    starts = Cast <to = 7> (rounded)
    ends = Add (starts, size)
    fitted = Slice (resized, starts, ends, axes)
"""


def with_preprocessing(model: onnx.ModelProto, policy: Policy) -> onnx.ModelProto:
    """Return `model` behind a graph that makes the evaluation view of uint8 [batch, height, width, 3]."""
    shorter, size = policy.evaluation.shorter_side, policy.size
    mean, std = (", ".join(f"{255 * value:.9f}" for value in values) for values in (policy.mean, policy.std))
    # Pillow's cubic has a = −0.5, and ONNX's has −0.75 by default.
    kernel = '"cubic", cubic_coeff_a = -0.5' if policy.interpolation == "bicubic" else '"linear"'
    resize = f"Resize <mode = {kernel}, antialias = 1, exclude_outside = 1>"
    fit = (_STRETCH if shorter is None else _CENTRE_CROP).format(shorter=shorter, resize=resize)
    opset = next(each.version for each in model.opset_import if not each.domain)
    front = onnx.parser.parse_model(f"""
        <ir_version: {model.ir_version}, opset_import: ["": {opset}]>
        front (uint8[batch, height, width, 3] pictures) => (float[batch, 3, {size}, {size}] views)
        <int64[1] size = {{{size}}}, float[3, 1, 1] mean = {{{mean}}}, float[3, 1, 1] std = {{{std}}}>
        {{
            planes = Transpose <perm = [0, 3, 1, 2]> (pictures)
            leading = Shape <end = 2> (planes)
            {fit}
            levels = Cast <to = 1> (fitted)
            centred = Sub (levels, mean)
            views = Div (centred, std)
        }}
    """)
    front = onnx.compose.add_prefix(front, "front/", rename_inputs=False, rename_outputs=False)
    return onnx.compose.merge_models(front, model, io_map=[("views", "images")])
