"""A call of every natively lowered operator, by family.

A case is a Python expression, whose free names are those of operator_operands.py. Semicolons
separate cases, and `{a b}` stands for one case with each word. A view does no work, so its case
adds 1 to it. tests/test_operator_suite.py fails for a lowering that no case reaches.
"""

import re

_TORCH = {
    "arithmetic": """
        torch.{abs neg sign sgn frac reciprocal round floor ceil trunc signbit deg2rad rad2deg}(x)
        torch.{isnan isinf isposinf isneginf nan_to_num}(x); x.round(decimals=2); x.clamp(-1, 1)
        torch.{add sub rsub mul div true_divide copysign nextafter heaviside}(x, y)
        torch.{maximum minimum fmax fmin clamp_min clamp_max eq ne lt le gt ge}(x, y)
        torch.{floor_divide remainder fmod}(x, big); x {// %} 0.3; x.div(big, rounding_mode="trunc")
        torch.{addcmul addcdiv lerp}(x, y, p); prims.fma(x, y, p); x * {row column}
        x.add(y, alpha=2); x.where(mask, y); x.masked_fill(mask, 0); i {+ * // % & | ^ <} j
        i {<< >>} shifts; ~i; torch.bitwise_{left right}_shift(i, shifts)
        torch.logical_{and or xor}(mask, other_mask); mask.logical_not(); i // 7; i ** 2
        pixels + pixels
    """,
    "maths": """
        torch.{exp exp2 expm1 sin cos tan sinh cosh tanh atan asinh erf erfc}(x); big.sinc()
        torch.{sqrt rsqrt log log2 log10 log1p asin acos atanh logit special.entr}(p); big.acosh()
        torch.{atan2 hypot logaddexp logaddexp2}(x, y); torch.{xlogy special.xlog1py}(x, p)
        p ** {2 3 0.5 1.7 x}; 2 ** x
    """,
    "complex": """
        torch.view_as_real(torch.view_as_complex(pairs) {* + /} torch.view_as_complex(pairs[0]))
        torch.view_as_real(torch.{complex polar}(x, y)); torch.view_as_complex(pairs).{abs angle}()
        torch.view_as_real(torch.view_as_complex(pairs).{exp log sqrt sgn tanh conj_physical}())
        torch.view_as_real(torch.view_as_complex(pairs).{sum cumsum}({0 1}))
    """,
    "activations": """
        F.{relu leaky_relu elu celu gelu silu mish softplus sigmoid logsigmoid}(x)
        F.{hardtanh hardsigmoid hardswish hardshrink softshrink}(x); F.gelu(x, approximate="tanh")
        F.threshold(x, 0.1, 2.0); F.prelu(image, channel); F.glu(even)
    """,
    "copies": """
        x.{clone double half bfloat16 int bool}(); pixels.float()
        prims.convert_element_type(i, x.dtype); aten.copy(x, row); x.t().contiguous()
        image.transpose(1, 3).clone(memory_format=row_major)
        aten.{alias t detach lift_fresh lift_fresh_copy}(x) + 1
        x.permute(1, 0) + x.view(cols, rows); x[None].squeeze(0) + 1; row.expand(rows, cols) + 1
        aten._unsafe_view(x, [-1]) + 1; aten._reshape_alias(x, [cols, rows], [rows, 1]) + 1
        x.view(torch.int32) + 1; x[1:, {1: ::2}] + 1; triples[:, 1] + 1; square.diagonal() + 1
        flat.unfold(0, 8, 4) + 1; flat.as_strided([rows, cols - 1], [cols, 1]) + 1
        [part + 1 for part in triples.unbind(1)]
        [part + 1 for part in x.{split unsafe_split}(cols // 2 + 1, 1)]
        [part + 1 for part in x.{split_with_sizes unsafe_split_with_sizes}([5, cols - 5], 1)]
        torch.{alias t squeeze}_copy(x); torch.transpose_copy(x, 0, 1); torch.unsqueeze_copy(x, 1)
        torch.permute_copy(image, [0, 2, 3, 1]); torch.view_copy(x, [-1]); x.narrow_copy(1, 2, 9)
        torch.expand_copy(row, [rows, cols]); torch.unfold_copy(flat, 0, 8, 4)
        torch.diagonal_copy(square); torch.unbind_copy(triples, 1)
        torch.split_with_sizes_copy(x, [5, cols - 5], 1); x.flip({0 1})
        prims.rev(x.detach(), [0, 1]); x.rot90(); x.roll(3, {0 1}); x.{tril triu}()
        row.repeat(rows, 1); x.repeat(1, 2); torch.{cat stack}([x, y, p], {0 -1})
        x.slice_scatter(y[:, 2:], 1, 2); x.select_scatter(row, 0, 3); torch.block_diag(a, b)
        square.diagonal_scatter(square[0]); torch.diag_embed(triples)
        F.{pixel_shuffle channel_shuffle}(image, 2); F.pixel_unshuffle(image[..., :6, :6], 2)
        F.pad(image, [1, 2, 2, 1], "{constant reflect replicate circular}")
        F.pad(signal, [3, 3], "{reflect replicate}"); F.pad(volume, [1] * 6, "{reflect replicate}")
    """,
    "creation": """
        torch.{zeros ones}(rows, cols); torch.full([rows, cols], 2.0); torch.eye(rows, cols)
        torch.{zeros ones}_like(x); torch.full_like(x, 2); x.new_{zeros ones}(x.shape)
        x.new_full(x.shape, 2); torch.fill(x, 2); aten.zero(x); x + torch.scalar_tensor(2)
        torch.empty(rows, cols).fill_(2); torch.empty_like(x).fill_(2); x.new_empty(x.shape).zero_()
        torch.empty_permuted(x.shape, [1, 0]).zero_()
        torch.empty_strided(x.shape, x.stride()).zero_()
        x.new_empty_strided(x.shape, x.stride()).zero_(); torch.linspace(0, 1, rows * cols)
        torch.arange(rows * cols); torch.arange(0, rows * cols / 2, 0.5)
        prims.iota(rows * cols, start=3, step=2, dtype=i.dtype, device="cpu", requires_grad=False)
    """,
    "random": """
        torch.{rand randn}_like(x); torch.randint_like(i, 100); torch.bernoulli(p)
        torch.native_dropout(x, 0.1, True)[0]; torch.randperm(rows * cols)
    """,
    "reductions": """
        x.{sum mean amax amin max min argmax argmin var std logsumexp nansum}({0 1})
        x.{sum mean max min aminmax argmax var norm count_nonzero}(); near_one.prod({0 1})
        torch.{var_mean std_mean}(x, 1); prims.var(x.detach(), [1], 1); image.{sum var}([0, 2, 3])
        image.mean([2, 3]); triples.{sum amax}({0 1}); {i mask pixels}.sum(); square.trace()
        (x > 3).any({0 1}); (x < 3).all({0 1}); torch.linalg.vector_norm(x, {1 2 3 math.inf}, 1)
        aten.norm(x, 2, [0]); x.renorm(2, 0, 1.0)
    """,
    "scans": "x.cumsum({0 1}); flat.cumsum(0); near_one.cumprod({0 1}); mask.cumsum(1)",
    "sorting": """
        x.sort(dim={0 1}, stable=True); distinct.sort().values; flat.argsort(stable=True)
        i.sort(stable=True); distinct.topk({2 20}).values; flat.topk(50).values
        x.{cummax cummin}({0 1}); torch.searchsorted(row.sort().values.detach(), {x 0.5})
        x.detach().histc(16, -2, 2); torch.bucketize({x 0.5}, row[:9].sort().values.detach())
    """,
    "experts": "torch._grouped_mm(tokens, experts.mT, group_ends)",
    "normalisation": """
        x.{softmax log_softmax}({0 1}); aten._safe_softmax(x, 1); image.softmax(1)
        F.layer_norm(x, [cols], row, other_row); F.rms_norm(x, [cols], row); F.normalize(x)
        F.group_norm(image, 4, channel, other_channel); F.instance_norm(image)
        F.batch_norm(image, mean, variance, channel, other_channel, {False True})
        aten._native_batch_norm_legit(image, channel, other_channel, True, 0.1, 1e-5)[0]
        aten._native_batch_norm_legit_no_training(image, None, None, mean, variance, 0.1, 1e-5)[0]
        torch._weight_norm(x, column, 0)
    """,
    "losses": """
        F.{mse l1 smooth_l1 huber}_loss(x, y); F.soft_margin_loss(x, signs)
        F.binary_cross_entropy_with_logits(x, chances)
        aten.binary_cross_entropy_backward(signs, p.detach(), chances, None, 0)
        F.{cross_entropy nll_loss}(x, labels); F.cross_entropy(image, segments)
    """,
    "indexing": """
        x[picks]; x[:, labels]; x[picks, labels]; x.index_select(0, picks); x.take(places)
        x.gather(1, shuffles); aten._unsafe_index(x, [picks]); x.put(places, flat)
        aten._unsafe_masked_index(x, mask, [picks], 0); x.masked_scatter(mask, y)
        aten._unsafe_masked_index_put_accumulate(x, mask, [picks], y); x.index_put([order], y)
        x.index_put([picks], y, True); aten._unsafe_index_put(x, [order], y)
        x.index_{add copy}(0, order, y); x.index_fill(0, picks, {1 signs[0,0]})
        x.index_reduce(0, picks, y, "amax"); x.scatter(1, shuffles, {y 1})
        x.scatter(1, spots, {y.detach() 1}, reduce="add"); x.scatter_add(1, spots, y)
        x.scatter_reduce(1, spots, y, "{amax mean}"); F.embedding(picks, x)
        F.embedding_bag(picks, x, offsets, mode="{sum mean max}")
        F.embedding_bag(picks, x, offsets, mode="sum", per_sample_weights=column[:, 0])
    """,
    "distances": """
        torch.cdist(points, other_points, {1 2}); F.pdist(points); F.cosine_similarity(x, y)
    """,
    "pooling": """
        F.{max avg}_pool2d(image, {2 3,2,1}); F.{max avg}_pool3d(volume, 2)
        F.adaptive_{max avg}_pool2d(image, 5); F.adaptive_{max avg}_pool3d(volume, 3)
    """,
    "resizing": """
        F.interpolate(image, scale_factor={2 0.6}, mode="{nearest bilinear bicubic}")
        F.interpolate(image, scale_factor=1.5, mode="nearest-exact")
        F.interpolate(image, scale_factor=0.4, mode="{bilinear bicubic}", antialias=True)
        F.interpolate(signal, scale_factor=2, mode="{linear nearest nearest-exact}")
        F.interpolate(volume, scale_factor=1.5, mode="{trilinear nearest nearest-exact}")
        F.grid_sample(image, grid, "{nearest bilinear bicubic}", align_corners=False)
        F.affine_grid(theta, [len(theta), 1, 48, 48], align_corners=False)
    """,
    "products": """
        a @ {b deep}; deep @ b; F.linear(a, weight, wide); stack @ other_stack
        flat.{dot vdot}(flat); torch.addmv(tall, a, deep)
        torch.baddbmm(wide[0], stack, other_stack); row.outer(column[:, 0])
        x.addr(column[:, 0], row); torch.linalg.cross(triples, triples.flip(1))
        torch._int_mm(a_int8, weight_int8.t())
        torch._weight_int8pack_mm(a_bf16, weight_int8, scales)
        aten._weight_int4pack_mm_for_cpu(a_bf16, weight_int4, 32, affine)
    """,
    "attention": """
        F.scaled_dot_product_attention(query, key, value, is_causal={False True})
    """,
    "convolution": """
        F.conv2d(image, filters, channel, {1 2}, 1); F.conv2d(image, pointwise)
        F.conv2d(image, depthwise, padding=2, groups=channels); F.conv2d(image, grouped, groups=4)
        F.conv_transpose2d(image, filters, stride=2); F.conv1d(signal, filters_1d, padding=1)
        F.conv3d(volume, filters_3d, padding=1); F.unfold(image, 3); F.fold(patches, 12, 3)
    """,
}

_NUMPY = {
    "arithmetic": """
        np.{negative positive conjugate absolute fabs sign square reciprocal signbit}(x)
        np.{rint floor ceil trunc fix round around nan_to_num radians degrees deg2rad rad2deg}(x)
        np.{isnan isinf isfinite isposinf isneginf}(x); np.round(x, 2); np.clip(x, -1, 1)
        np.{add subtract multiply divide copysign nextafter heaviside isclose}(x, y); x.clip(0)
        np.{maximum minimum fmax fmin equal not_equal less less_equal greater greater_equal}(x, y)
        np.{floor_divide remainder fmod divmod}(x, big); x * {row column}; i {+ * // % & | ^ <} j
        i {<< >>} shifts; ~i; i // 7; i ** 2; pixels + pixels; np.logical_not(mask)
        np.logical_{and or xor}(mask, other_mask); np.where(mask, x, y); np.polyval(row[:4], x)
        np.select([mask, other_mask], [x, y]); np.add.outer(column[:, 0], row); np.add(x, y, out=p)
        np.add(x, y, out=p, where=mask)
    """,
    "maths": """
        np.{exp exp2 expm1 sin cos tan sinh cosh tanh arctan arcsinh cbrt sinc}(x); np.arccosh(big)
        np.{sqrt log log2 log10 log1p arcsin arccos arctanh}(p); p ** {3 1.7 x}
        np.{arctan2 hypot logaddexp logaddexp2}(x, y); np.float_power(p, x)
    """,
    "copies": """
        np.{array copy asfortranarray}(x); x.{copy flatten}(); np.{ascontiguousarray ravel}(x.T)
        x.astype(np.float32); np.astype(x, np.int32); np.{float16 float32 bool_ int8 int16}(x)
        np.{float64 int32 uint16 uint32 uint64 int64}(pixels); np.uint8(i)
        np.{asarray asanyarray real squeeze transpose}(x) + 1
        {np np.linalg}.matrix_transpose(x) + 1
        np.{atleast_1d atleast_2d atleast_3d flip flipud fliplr rot90}(x) + 1
        np.{swapaxes moveaxis}(x, 0, 1) + x.reshape(cols, rows); np.expand_dims(x, 1) + 1
        np.broadcast_to(row, x.shape) + 1; np.add(*np.broadcast_arrays(row, column))
        x[1:, {1: ::2}] + 1; square * np.diagonal(square); sliding_window_view(flat, 4) + 1
        x * np.{ndim size isscalar iterable iscomplexobj isrealobj}(x); x * np.shape(x)[0]
        x.astype(np.result_type(x, y))
        [part + 1 for part in np.{split hsplit vsplit array_split}(x, [5])]
        np.{concatenate stack}([x, y, p], {0 -1}); np.{hstack vstack dstack column_stack}([x, y])
        np.{r_ c_}[x, y]; np.append(x, y); np.delete(x, 3, 1); np.insert(x, 3, 0.0, 1)
        np.pad(x, 2, "{constant edge wrap reflect symmetric}"); np.roll(x, 3, {0 1})
        np.{tril triu}(x); np.tile(row, (rows, 1)); np.repeat(x, 2, {0 1}); np.diag(square[0])
        np.meshgrid(row, column); x.fill(2); np.copyto(x, y); np.copyto(x, y, where=mask)
        np.putmask(x, mask, y); operator.setitem(x, {slice(1,None) mask}, 0)
        np.fill_diagonal(square, square.sum(1))
    """,
    "creation": """
        np.{zeros ones}(x.shape) + x; np.full(x.shape, row[0]); np.{zeros ones}_like(x)
        np.full_like(x, 2); np.add(x, y, out=np.empty(x.shape)); np.add(x, y, out=np.empty_like(x))
        np.arange(flat.size) * flat; np.linspace(row[0], row[1], flat.size)
        square * np.{eye tri identity}(len(square))
    """,
    "reductions": """
        np.{sum mean max min argmax argmin var std ptp}(x, {0 1 None}); np.{amax amin}(i, 1)
        np.{nansum nanmean nanmax nanmin}(x, {0 1}); np.{prod nanprod}(near_one, {0 1})
        np.any(x > 3, {0 1}); np.all(x < 3, {0 1}); np.count_nonzero(x); np.maximum.reduce(x)
        triples.{sum max}({0 1}); {i mask pixels}.sum(); x.sum(1, where=mask)
        square / np.trace(square); np.average(x, 1, p); np.linalg.norm(x, axis={0 1})
        np.linalg.vector_norm(x, ord=1); np.{diff gradient trapezoid}(x)
    """,
    "scans": """
        np.cumsum(x, {0 1 None}); np.cumprod(near_one, 1); np.maximum.accumulate(x, {0 1})
    """,
    "sorting": """
        np.sort(x, {0 1 None}); np.argsort({x i}, kind="stable"); np.searchsorted(np.sort(row), x)
    """,
    "indexing": """
        x[picks]; x[:, labels]; x[picks, labels]; np.take(x, picks, 0)
        x[np.ix_(picks, labels[:99])]; np.take_along_axis(x, spots, 1)
        np.put_along_axis(x, shuffles, y, 1); operator.setitem(x, order, y)
        np.{add maximum}.at(flat, places // 2, x.ravel())
        np.bincount(spots.ravel(), {None flat}, cols)
    """,
    "products": """
        np.{matmul linalg.matmul dot}(a, b); a @ deep; stack @ other_stack; np.inner(a, weight)
        np.tensordot(a, b, 1); np.{vdot vecdot linalg.vecdot}(x, y); np.outer(column, row)
        np.kron(x[::2, ::2], y[:2, :2]); np.cross(triples, triples[::-1])
        np.linalg.matrix_power(a[:, :32][:32], 5); np.linalg.multi_dot([a, b, weight])
        np.einsum("{ij,ij->i ij,ij->j}", x, y); np.{correlate convolve}(flat, row[:9])
        np.{cov corrcoef}(a); np.linalg.norm(x)
    """,
}


def _expanded(case):
    if not (choice := re.search(r"\{(.*?)\}", case)):
        return [case]
    before, after = case[: choice.start()], case[choice.end() :]
    return [each for word in choice[1].split() for each in _expanded(before + word + after)]


def _cases(families):
    """Each case's family."""
    return {
        case: family
        for family, text in families.items()
        for written in re.split("[;\n]", text)
        for case in _expanded(written.strip())
        if case
    }


CASES = {"numpy": _cases(_NUMPY), "torch": _cases(_TORCH)}
