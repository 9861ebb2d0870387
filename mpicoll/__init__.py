"""Checked, keyed, fast collectives and distributed indexing for NumPy on MPI."""

from .distributed import HaloPlan, IndexPlan, Transfer
from .errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    MismatchError,
    PeerExitedError,
    SumOverflowError,
)
from .group import Group
from .ops import (
    BroadcastRecv,
    BroadcastSend,
    CollectiveAllToAll,
    CollectiveGather,
    CollectiveReduce,
    CollectiveReduceScatter,
    Op,
    Operation,
    Output,
    XlaGather,
    XlaRecv,
    XlaSend,
)
from .proto import (
    DataType,
    GatherDimensionNumbers,
    RemoteTensorHandle,
    ResourceDtypeAndShape,
    ScatterDimensionNumbers,
    TensorShapeProto,
)
from .scope import Scope
from .startup import init
from .xla import xla_gather, xla_scatter

__version__ = "0.2.0"

__all__ = [
    "BroadcastRecv",
    "BroadcastSend",
    "CollectiveAllToAll",
    "CollectiveGather",
    "CollectiveReduce",
    "CollectiveReduceScatter",
    "DataType",
    "DeadlineExceededError",
    "Error",
    "GatherDimensionNumbers",
    "Group",
    "HaloPlan",
    "IndexPlan",
    "InvalidArgumentError",
    "MismatchError",
    "Op",
    "Operation",
    "Output",
    "PeerExitedError",
    "RemoteTensorHandle",
    "ResourceDtypeAndShape",
    "ScatterDimensionNumbers",
    "Scope",
    "SumOverflowError",
    "TensorShapeProto",
    "Transfer",
    "XlaGather",
    "XlaRecv",
    "XlaSend",
    "init",
    "xla_gather",
    "xla_scatter",
]
