"""The op table's rows, by canonical key, for what torch's schemas and tags do not tell.

An op that no row names is arithmetic, and is checked.
"""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Never look at a value. Attribute reads and names that start with `is_` are inert too.
INERT = _words("""
    size dim ndimension numel nelement stride storage_offset element_size data_ptr const_data_ptr
    len hash dir get_device dim_order dense_dim sparse_dim nnz storage untyped_storage storage_type
    requires_grad retain_grad register_hook register_post_accumulate_grad_hook record_stream
    share_memory resize resize_as set setstate reduce_ex reduce_ex_internal result_type can_cast
    promote_types set_grad_enabled device parse_to has_compatible_shallow_copy_type
    qscheme q_scale q_zero_point q_per_channel_axis q_per_channel_scales q_per_channel_zero_points
    record_function_enter record_function_enter_new record_function_exit assert assert_async
    make_dual make_subclass nested_tensor_size nested_tensor_strides nested_tensor_storage_offsets
    apply map map2 coalesced sparse_resize sparse_resize_and_clear resize_as_sparse
""")

#: Make a tensor whose values are finite and owe nothing to any operand's.
FRESH = _words("""
    zeros ones eye rand randn randint randperm zeros_like ones_like rand_like randn_like
    randint_like new_zeros new_ones tril_indices triu_indices zero random efficientzerotensor
""")

UNINITIALISED = _words("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided new
    cudnn_rnn_flatten_weight
""")

#: Views, or copies that only reshape, beyond those that their schema calls views.
VIEWS = _words("""
    atleast_1d atleast_2d atleast_3d broadcast_tensors as_subclass unsafe_view unsafe_chunk
    unsafe_split unsafe_split_with_sizes meshgrid iter pos neg_view
""")

#: Copy or select elements. Their backward may add gradients up, so their site is noted.
MOVES = _words("""
    getitem index index_select gather take take_along_dim masked_select embedding clone deepcopy
    cat stack hstack vstack dstack row_stack column_stack block_diag cartesian_prod combinations
    repeat repeat_interleave tile expand expand_as broadcast_to as_strided unfold im2col
    flip fliplr flipud reversed roll rot90 fftshift ifftshift tril triu diag diagflat diag_embed
    pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle lazy_clone conj_physical
    slice_scatter select_scatter diagonal_scatter as_strided_scatter masked_scatter index_copy
    max_unpool1d max_unpool2d max_unpool3d upsample_nearest complex lu_unpack module_load
    to_dense to_mkldnn to_sparse to_sparse_coo to_sparse_csr to_sparse_csc to_sparse_bsr
    to_sparse_bsc sparse_mask pack_padded_sequence pad_packed_sequence
    nested_tensor nested_tensor_from_mask nested_tensor_from_tensor_list nested_from_padded
    nested_view_from_jagged chunk_cat all_gather_copy_in unsafe_index unsafe_masked_index
    frombuffer from_file
""")

#: Moves that give all their operands the result's dtype.
JOINS = _words("cat stack hstack vstack dstack row_stack column_stack block_diag")

#: Fills whose last argument is the value, which they convert to the result's dtype.
CONVERTING_FILLS = _words("full full_like new_full fill masked_fill index_fill where")

#: Moves that can write a constant: a +inf that they write is a sentinel.
FILLS = _words("""
    full full_like new_full fill constant fill_diagonal masked_fill index_fill where scatter
    pad pad_sequence constant_pad_nd to_padded_tensor nested_to_padded_tensor
""")

#: Moves that can change the dtype, with the position and the keyword of their source.
CASTS = (
    dict.fromkeys(
        _words("""
            to type type_as to_copy half bfloat16 float double cfloat cdouble chalf byte char
            short int long autocast_to_reduced_precision autocast_to_full_precision
            quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic
        """),
        (0, "input"),
    )
    | dict.fromkeys(("tensor", "as_tensor"), (0, "data"))
    | dict.fromkeys(("index_put", "unsafe_index_put"), (2, "values"))
    | {"asarray": (0, "obj"), "scalar_tensor": (0, "s"), "new_tensor": (1, "data")}
    | {"copy": (1, "other"), "setitem": (2, "value"), "put": (2, "source")}
)

#: Test values, or handle bits: they neither make a fault nor use one.
TESTS = _words("""
    eq ne lt le gt ge greater greater_equal less less_equal not_equal equal isclose allclose isin
    isnan isinf isfinite isposinf isneginf isreal signbit contains any all count_nonzero
    logical_and logical_or logical_xor logical_not and or xor iand ior ixor ror rxor invert
    lshift rshift ilshift irshift rlshift rrshift bitwise_and bitwise_or bitwise_xor bitwise_not
    bitwise_left_shift bitwise_right_shift hash_tensor int_repr bool is_nonzero
    amp_foreach_non_finite_check_and_unscale amp_update_scale
""")

#: Choose by value. They are silent on NaN, but they are a use of a held fault.
PICKS = _words("""
    max min amax amin aminmax argmax argmin sort msort argsort topk kthvalue median mode
    cummax cummin unique unique_consecutive nonzero nonzero_static argwhere searchsorted bucketize
    multinomial one_hot histc histogram histogramdd unpack_dual fused_moving_avg_obs_fake_quant
""")

#: Hand values to Python, by their exact names: `Tensor.float` is a cast, `__float__` is not.
READS = _words("""
    item tolist numpy __array__ __dlpack__ __repr__ __str__ __format__ __float__ __int__
    __index__ __complex__ __bool__ _local_scalar_dense
""")

SPARSE_CONSTRUCTORS = _words("""
    sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor
    sparse_compressed_tensor
""")

#: Elementwise, though torch does not tag them so.
ELEMENTWISE = _words("""
    floor_divide hardswish log_sigmoid softsign tanhshrink polar ndtr normal poisson bernoulli
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout
    native_dropout fake_quantize_per_tensor_affine
""")

#: Take an infinity as a bound or a limit, and can replace a bad element by a good one.
BOUNDED = _words("""
    clamp minimum maximum fmin fmax hardtanh threshold relu relu6 nan_to_num nextafter
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
""")

NAN_AWARE = _words("nansum nanmean nanmedian nanquantile nan_to_num fmin fmax")

#: Draw random numbers into their first argument, whose old values do not matter.
DRAWS = _words("""
    normal uniform exponential cauchy log_normal geometric kaiming_uniform kaiming_normal
""")

#: In place, these leave every bad element as it was, so the operand needs no saving.
HARMLESS_IN_PLACE = _words("relu abs ceil floor round trunc")

#: In place, the range of a finite operand is all that a verdict on these needs.
JUDGED_BY_RANGE = _words("""
    add sub mul div addcmul addcdiv lerp addmm baddbmm addbmm index_add scatter_add clamp
    dropout silu elu leaky_relu hardtanh hardswish hardsigmoid relu6 sigmoid tanh
""")

#: Products, by the positions and keywords of the factors.
PRODUCTS = (
    dict.fromkeys(
        _words("""
            matmul mm bmm mv dot vdot inner vecdot outer kron tensordot linear scaled_mm sparse_mm
            conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
        """),
        (0, 1, "input", "other", "weight", "mat2"),
    )
    | dict.fromkeys(
        ("addmm", "baddbmm", "addbmm", "addmv", "addr"), (1, 2, "mat1", "mat2", "batch1", "batch2")
    )
    | dict.fromkeys(
        ("bilinear", "scaled_dot_product_attention", "multi_head_attention_forward"),
        (0, 1, 2, "query", "key", "value"),
    )
    | dict.fromkeys(("einsum", "multi_dot", "chain_matmul"), tuple(range(16)))
)

#: Their results grow no faster than the sum of their operands.
ADDITIVE = _words("add sub sum mean cumsum log_softmax logsumexp logaddexp")

#: Their zeros and subnormals are exact, so they cannot underflow.
EXACT_NEAR_ZERO = BOUNDED | _words("""
    add sub neg abs sum cumsum dropout ceil floor round trunc sign sqrt
""")

#: Elementwise, and exactly zero where all their tensors are.
ZERO_AT_ZERO = _words("mul div addcmul addcdiv lerp pow square tanh silu gelu leaky_relu")

#: Losses whose names do not end in `_loss`.
LOSSES = _words("cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div")

#: Keep running statistics, in arguments that their schemas do not mark as written.
RUNNING_STATISTICS = _words("batch_norm native_batch_norm instance_norm")

#: Arguments that other ops write, though their schemas do not say so.
UNDECLARED_WRITES = {"all_gather_copy_in": (1,)}

#: Integer results of these can outgrow any polynomial in the operands.
EXPONENTIAL = _words("""
    pow square prod cumprod matrix_power vander scatter_reduce index_reduce scatter lcm ldexp
    diff logspace
""")

#: Integer results of these are never further from zero than an operand.
NEVER_WRAP = _words("""
    clamp minimum maximum fmin fmax relu relu6 hardtanh threshold remainder fmod gcd sign sgn
    ceil floor round trunc bincount heaviside nan_to_num matrix_rank nanmedian unravel_index
""")

#: Autograd nodes that pass on or drop elements of a gradient, and so cannot spoil one.
QUIET_NODES = _words("""
    view unsafe_view reshape_alias t transpose permute squeeze unsqueeze select slice split
    split_with_sizes unbind cat stack clone alias relu threshold neg
""")


#: Attention kernels. Their results after the first are workspace, padded with +inf or unwritten.
WITH_WORKSPACE = _words("""
    scaled_dot_product_efficient_attention scaled_dot_product_flash_attention
    scaled_dot_product_cudnn_attention efficient_attention_forward flash_attention_forward
    cudnn_attention_forward cudnn_rnn miopen_rnn
""")

#: The names under which autograd saves such workspace.
PADDED = _words("logsumexp log_sumexp softmax_logsumexp")

#: Ops that can turn nonzero values into zero, and which of their tensors are the factors.
SHRINKING = dict.fromkeys(_words("mul div pow exp to_copy"), slice(None)) | {
    "addcmul": slice(1, None)
}

#: Give zero only for a zero or infinite operand, or never, so any other zero is an underflow.
ZERO_ONLY_FROM_ZERO = _words("mul div reciprocal square pow ldexp")
NEVER_ZERO = _words("exp exp2 sigmoid softmax erfc")

#: Divide by their last tensor operand.
DIVISIONS = _words("div floor_divide reciprocal addcdiv remainder fmod")

#: Make an evenly spaced sequence from numbers alone.
SEQUENCES = _words("arange range linspace logspace")

#: Their results are not unique, so two dtypes need not agree on them.
DECOMPOSITIONS = _words("svd eig eigh qr")

#: Divide by the number of elements less one.
SPREADS = _words("std var std_mean var_mean")

#: Draw from a distribution that an operand gives. On a device, a NaN there trips an assertion.
SAMPLERS = _words("multinomial bernoulli poisson binomial normal gumbel_softmax")

#: Touch only the elements of their first operand that an index names, by the form of that index.
INDEXED = (
    dict.fromkeys(_words("getitem setitem index index_put"), "subscript")
    | dict.fromkeys(_words("index_select index_add index_copy index_fill index_reduce"), "rows")
    | dict.fromkeys(_words("gather scatter scatter_add scatter_reduce"), "elements")
    | dict.fromkeys(_words("take put"), "flat")
)

#: Autograd nodes that keep each element of a gradient in its place, though they are no arithmetic.
SAME_PLACE_NODES = _words("threshold where masked_fill to_copy clone alias")

#: Autograd nodes that send a zero gradient for what their call did not select.
SELECTING_NODES = _words("""
    where masked_fill index index_put masked_select select slice gather clamp minimum maximum
    nansum nan_to_num
""")

#: Elementwise nodes whose derivative is a constant or a choice, so that `nansafe` need not repair.
LINEAR_NODES = _words("add sub neg clone relu")

#: Optimizers that mix the elements of a parameter.
MIXING_OPTIMIZERS = _words("muon adafactor")


#: Their -inf at zero is a log-probability, which does no harm in itself.
LOGARITHMS = _words("""
    log log2 log10 log1p xlogy xlog1py logit logdet slogdet logsumexp logcumsumexp log_softmax
    log_sigmoid log_ndtr logaddexp logaddexp2
""")

#: These pass an infinite mask on, and their finite results are no larger than an operand.
NEVER_GROWING = BOUNDED - NAN_AWARE - _words("threshold nextafter") | _words("neg abs")

#: Add up many elements.
ACCUMULATING = _words("sum mean cumsum")

#: Those of `INDEXED` that read the elements. The rest write them, or copy the whole operand.
LOOK_UPS = _words("getitem index index_select gather take")

#: Collectives: those whose tensor may hold anything before them, and those that write none.
RECEIVING = _words("recv irecv broadcast")
SENDING = _words("send isend")


#: These can turn a very low value into a very high one.
SIGN_TURNING = _words("sub neg abs")

#: Optimizers whose update is finite for modest gradients, settings up to 1 and a positive `eps`.
STEADY_OPTIMIZERS = _words("sgd adam adamw adamax adagrad")

#: Normalise by a sum of squares, which can overflow and leave a result that is finite and wrong.
#: `True` where the kernel keeps that sum in float32, and `False` where it has the operand's dtype.
NORMALISATIONS = dict.fromkeys(
    _words("""
        layer_norm native_layer_norm rms_norm fused_rms_norm group_norm native_group_norm
        instance_norm batch_norm native_batch_norm
    """),
    True,
) | dict.fromkeys(
    _words("""
        normalize cosine_similarity cosine_embedding_loss corrcoef local_response_norm weight_norm
        renorm
    """),
    False,
)

COMPARISONS = _words("eq ne lt le gt ge greater greater_equal less less_equal not_equal")
#: Convert a Python number to their integer tensor's dtype before they compare it with the elements.
AGAINST_A_NUMBER = COMPARISONS | _words("clamp hardtanh threshold")
#: Give the place of the largest or the smallest element. A NaN wins that place.
RANKING = _words("argmax argmin topk")
#: Picks that give the elements that they choose, so that a held fault can be followed through them.
PICKING_VALUES = _words("max min amax amin aminmax sort msort median kthvalue cummax cummin")
#: Allocate memory and write nothing to it.
EMPTY = UNINITIALISED - _words("new cudnn_rnn_flatten_weight")
#: Inert, but they hand out the memory or write to it in a way that we do not follow.
EXPOSING = _words("""
    data_ptr const_data_ptr storage untyped_storage share_memory resize resize_as set setstate
    apply map map2 reduce_ex reduce_ex_internal
""")
#: Move their first operand by an amount that may be too small to count.
UPDATES = _words("add sub lerp addcmul addcdiv")
#: On a device these assert that their operand is a probability, which ends the process's context.
ASSERTING = SAMPLERS | _words("binary_cross_entropy")

#: Elementwise, and draw random numbers.
RANDOM_ELEMENTWISE = DRAWS | {key for key in ELEMENTWISE if "dropout" in key} | _words("rrelu")
#: Their numbers are limits, to which an infinity is no operand.
LIMITED = _words("softplus")
#: Collectives: they return before the data has arrived; they wait for it; they only wrap a tensor.
ASYNCHRONOUS, WAITING = _words("irecv"), _words("wait_tensor")
WRAPPING = _words("wrap_tensor wrap_tensor_autograd")
#: Collectives that write to an argument of this name, and not to their first.
WRITTEN_BY_COLLECTIVE = {"gather": "gather_list"}
#: Collectives that combine the ranks' values.
REDUCING = _words("""
    reduce all_reduce allreduce all_reduce_coalesced allreduce_coalesced reduce_scatter
    reduce_scatter_tensor reduce_scatter_single reduce_scatter_base reduce_scatter_tensor_coalesced
""")
#: A bundle is never allowed to call these, which can read a file or run code.
UNSAFE_TO_REPRODUCE = _words("from_file frombuffer type deepcopy")
#: Linear in their tensor when the other operand is a number, which scales it by this power.
SCALING = {"mul": 1, "div": -1}
#: Give zero if any one of their tensors is zero. The rest of `ZERO_AT_ZERO` need all to be.
ZERO_AT_ANY_ZERO = _words("mul")
NEGATIONS = _words("neg")
#: Hand a tangent to the program.
GIVING_TANGENTS = _words("unpack_dual")
