from orchestrator.compiler.build import loops


def kernel(rows):
    return f"""
    #pragma omp parallel
    {{
        {{
            #pragma omp for
            for(int64_t x0=0L; x0<({rows}); x0+=1L)
            {{
                for(int64_t x1=0L; x1<(32L); x1+=16L)
                {{
                    for (long x1_inner = 0; x1_inner < 16; x1_inner++)
                }}
                for(int64_t x1=0L; x1<(5L); x1+=1L)
            }}
        }}
        {{
            for(int64_t x0=0L; x0<(7L); x0+=1L)
        }}
    }}
    for(int64_t x0=0L; x0<(ks1); x0+=1L)
"""


def test_a_region_over_free_sizes_is_shared_only_if_its_loops_are_long():
    condition = "#pragma omp parallel if((ks0) * (32L) + (ks0) * (5L) + (7L) >= 16384)"
    expected = kernel("ks0").replace("#pragma omp parallel", condition)
    assert loops.shared_only_if_long(kernel("ks0") + kernel("9L") + kernel("ks0")) == expected + kernel("9L") + expected
