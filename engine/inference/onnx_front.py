"""The evaluation view as an ONNX graph, to stand in front of a model."""

import onnx

from cpns.pipelines.augment.policy import Policy


def with_preprocessing(model: onnx.ModelProto, policy: Policy) -> onnx.ModelProto:
    """Return `model` behind a graph that resizes, crops and normalises uint8 [batch, height, width, 3]."""
    shorter, size = policy.evaluation_window(1, 1)[0], policy.size
    mean, std = (", ".join(f"{255 * value:.9f}" for value in values) for values in (policy.mean, policy.std))
    # Pillow's cubic has a = −0.5, and ONNX's has −0.75 by default.
    kernel = '"cubic", cubic_coeff_a = -0.5' if policy.interpolation == "bicubic" else '"linear"'
    opset = next(each.version for each in model.opset_import if not each.domain)
    front = onnx.parser.parse_model(f"""
        <ir_version: {model.ir_version}, opset_import: ["": {opset}]>
        front (uint8[batch, height, width, 3] pictures) => (float[batch, 3, {size}, {size}] views)
        <int64[1] shorter = {{{shorter}}}, int64[1] size = {{{size}}}, int64[2] axes = {{2, 3}},
         float half = {{0.5}}, float[3, 1, 1] mean = {{{mean}}}, float[3, 1, 1] std = {{{std}}}>
        {{
            planes = Transpose <perm = [0, 3, 1, 2]> (pictures)
            leading = Shape <end = 2> (planes)
            sides = Shape <start = 2> (planes)
            least = ReduceMin (sides)
            stretched = Mul (sides, shorter)
            new_sides = Div (stretched, least)
            new_shape = Concat <axis = 0> (leading, new_sides)
            resized = Resize <mode = {kernel}, antialias = 1, exclude_outside = 1> (planes, , , new_shape)
            margins = Sub (new_sides, size)
            real_margins = Cast <to = 1> (margins)
            halves = Mul (real_margins, half)
            rounded = Round (halves)
            starts = Cast <to = 7> (rounded)
            ends = Add (starts, size)
            cut = Slice (resized, starts, ends, axes)
            levels = Cast <to = 1> (cut)
            centred = Sub (levels, mean)
            views = Div (centred, std)
        }}
    """)
    front = onnx.compose.add_prefix(front, "front/", rename_inputs=False, rename_outputs=False)
    return onnx.compose.merge_models(front, model, io_map=[("views", "images")])
