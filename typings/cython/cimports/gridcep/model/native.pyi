# The C types of gridcep/model/native.pxd, as the type checker sees them.
from typing import Any, TypeAlias

Long: TypeAlias = int
Hash: TypeAlias = int
Int: TypeAlias = int
Byte: TypeAlias = int
Longs: TypeAlias = Any
Ints: TypeAlias = Any
Bytes: TypeAlias = Any
Doubles: TypeAlias = Any
LongTable: TypeAlias = Any
ConstLongs: TypeAlias = Any
ConstInts: TypeAlias = Any
ConstBytes: TypeAlias = Any
ConstDoubles: TypeAlias = Any
