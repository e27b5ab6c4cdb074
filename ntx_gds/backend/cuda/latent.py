from ntx_gds.backend.cuda.ops import CudaOps


class CudaLatentOps(CudaOps):
    pass
