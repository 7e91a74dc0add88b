"""Preserves the strides that code after a replaced node may rely on, such as a later `view`."""

from torch import Tensor
from torch.fx import Node

from vgkern.compiler.nodes import (
    PERMUTES,
    get_data_users,
    get_dim_order,
    get_example,
    get_op_name,
    insert_call,
    is_inplace,
)
from vgkern.compiler.runtime import restore_strides


def cast_like(source: Node, target: Node, anchor: Node) -> Node:
    """Insert a cast of `source` to the dtype of `target` before `anchor`."""
    node = insert_call(anchor, cast_tensor, source, get_example(target).dtype)
    node.meta["example_value"] = get_example(target)
    return node


def cast_tensor(tensor: Tensor, dtype: object) -> Tensor:
    return tensor.to(dtype)  # type: ignore[call-overload]


def preserve_strides(node: Node) -> None:
    """Give `node` the strides of its example value, as late as possible.

    An attention output is usually transposed and then copied. The kernels already write that order, so restoring the
    strides after that copy costs nothing.
    """
    while len(users := get_data_users(node)) == 1 and not is_inplace(users[0]):
        name = get_op_name(users[0])
        if name == "contiguous":
            return
        if name in ("reshape", "flatten") and _is_copy(users[0], node):
            node = users[0]
            break
        if name not in PERMUTES:
            break
        node = users[0]
    users = list(node.users)
    restore_node = insert_call(node.next, restore_strides, node, get_dim_order(get_example(node)))
    restore_node.meta = dict(node.meta)
    for user in users:
        user.replace_input_with(node, restore_node)


def _is_copy(result: Node, source: Node) -> bool:
    return get_example(result).untyped_storage() is not get_example(source).untyped_storage()
