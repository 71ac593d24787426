# The C types of gridcep/model/native.pxd, as the type checker sees them.
from typing import Any, TypeAlias

from numpy.typing import NDArray

Long: TypeAlias = int
Hash: TypeAlias = int
Int: TypeAlias = int
Byte: TypeAlias = int
Longs: TypeAlias = NDArray[Any]
Ints: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[Any]
Doubles: TypeAlias = NDArray[Any]
LongTable: TypeAlias = NDArray[Any]
ConstLongs: TypeAlias = NDArray[Any]
ConstInts: TypeAlias = NDArray[Any]
ConstBytes: TypeAlias = NDArray[Any]
ConstDoubles: TypeAlias = NDArray[Any]
