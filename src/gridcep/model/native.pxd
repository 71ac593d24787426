from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t

ctypedef int64_t Long
ctypedef uint64_t Hash
ctypedef int32_t Int
ctypedef uint8_t Byte
ctypedef int64_t[::1] Longs
ctypedef int32_t[::1] Ints
ctypedef uint8_t[::1] Bytes
ctypedef double[::1] Doubles
ctypedef int64_t[:, ::1] LongTable
ctypedef const int64_t[::1] ConstLongs
ctypedef const int32_t[::1] ConstInts
ctypedef const uint8_t[::1] ConstBytes
ctypedef const double[::1] ConstDoubles
