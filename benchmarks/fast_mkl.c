// MKL selects its fastest code only if this function returns 1. With LD_PRELOAD, this definition overrides MKL's.
int mkl_serv_intel_cpu_true(void) { return 1; }
