"""Changing a constant of a serialized export, without the `onnx` package, which prediction does not require."""

import re
import struct
from pathlib import Path

from detection.utils.errors import UserError

# In protobuf's wire format, the end of a NodeProto: its fourth and fifth inputs, its output, and its operator.
NMS_OPERATOR = b"\x22\x11NonMaxSuppression"
NMS_NODE_END = re.compile(rb"\n(.[\w/]+)\n.[\w/]+\x12.[\w/]+\Z", re.DOTALL)
MAX_NODE_BYTES = 200


def replace_nms_iou(content: bytes, nms_iou: float, path: Path) -> bytes:
    """Return the export `content` with `nms_iou` as the IoU threshold of its NMS node, if it has one."""
    operator_offset = content.find(NMS_OPERATOR)
    if operator_offset < 0:
        return content
    match = NMS_NODE_END.search(content[max(0, operator_offset - MAX_NODE_BYTES) : operator_offset])
    # The end of that input's TensorProto: its name, and the header of four bytes of raw data.
    prefix = b"\x42" + match[1] + b"\x4a\x04" if match else None
    if prefix is None or content.count(prefix) != 1:
        raise UserError(
            f"nms_iou={nms_iou} cannot be applied to {path}, which was modified after `stratadet export`. Remove "
            "--nms-iou, or export the run again."
        )
    value_offset = content.index(prefix) + len(prefix)
    return content[:value_offset] + struct.pack("<f", nms_iou) + content[value_offset + 4 :]
