from ntx_gds.backend.cuda.ops import CudaOps


class CudaExpertOps(CudaOps):
    pass
