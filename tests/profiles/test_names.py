import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import CAPTURES
from treeplay.profiles.names import family_of, short_names
from treeplay.profiles.table import read_tables


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("_fwd_grouped_kernel_stage1", "attention"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<cutlass::gemm::X>>(P)", "attention"),
        ("void flashinfer::BatchDecodeWithPagedKVCacheKernel<1>(P)", "attention"),
        ("void flashinfer::norm::RMSNormKernel<8u, __nv_bfloat16>(P)", "other"),
        ("nvjet_sm90_tst_256x32_64x5_2x1_v_bz_TNT", "matrix products"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 7168u>(float*)", "matrix products"),
        ("Cijk_Alik_Bljk_BBS_BH_MT128x256x32", "matrix products"),
        ("fused_moe_kernel", "MoE"),
        ("_fwd_kernel_ep_scatter_1", "MoE"),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", "communication"),
        ("void sglang::cross_device_reduce_1stage<__nv_bfloat16, 8>(RankData*)", "communication"),
        ("void deep_ep::internode_ll::dispatch<true, 7168>(void*)", "communication"),
        ("void at::native::vectorized_gather_kernel<16, long>(char*)", "other"),
        ("void copy_rows<float>(cublasLt::Params)", "other"),
    ],
)
def test_a_kernels_family_follows_from_its_name(name, family):
    assert family_of(name) == family


def test_the_names_of_a_real_profile_are_short_and_say_what_the_kernel_does():
    [table] = read_tables(CAPTURES / "profiles" / "same-3.prefill-8192.trace.json.gz")
    short = short_names(table.names)
    assert max(map(len, table.names)) > 600 and max(map(len, short.values())) < 80
    assert {"_fwd_kernel", "silu_kernel<BFloat16>", "MeanOps<float>"} < set(short.values())


def test_names_that_differ_only_near_their_end_show_where():
    names = [f"void ns::gemm_kernel<{'ns::Tile<128>, ' * 30}{end}>(P)" for end in ("Relu", "Gelu")]
    assert sorted(short_names(names).values()) == ["gemm_kernel<Gelu>", "gemm_kernel<Relu>"]


def test_a_mangled_name_gives_its_function_and_its_numbers():
    names = [f"_ZN5aiter14rmsnorm_kernelIDF16bLi{threads}EEEvPT_" for threads in (64, 256)]
    assert sorted(short_names(names).values()) == ["rmsnorm_kernel<256>", "rmsnorm_kernel<64>"]


@given(st.sets(st.lists(st.sampled_from(["_Z", "3", "k" * 40, *"a_<>(:, "])).map("".join)))
def test_no_two_kernels_share_a_short_name(names):
    assert len(set(short_names(names).values())) == len(names)
