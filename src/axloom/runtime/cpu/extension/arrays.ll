; The fields of NumPy's arrays, which `loading.py` checks, and shortcuts for the guards on them.
; A shortcut is a step of a table. It is given `ndarray` and a row of cells, and gives 0 or 1,
; or -1 with an error set.

%Array = type {
  i64,  ; 0 the reference count, in its low half
  ptr,  ; 1 type
  ptr,  ; 2 data
  i32,  ; 3 rank
  ptr,  ; 4 extents
  ptr,  ; 5 strides
  ptr,  ; 6 base
  ptr,  ; 7 dtype
  i32   ; 8 flags
}
%DType = type { [5 x i64], i64 }  ; The last is the size of an element.

; has_layout(array, dtype, *extents, *strides): whether the array is aligned, and has these.
; The numbers are not objects. The stride of an axis with no second element is not compared.
define i64 @has_layout(ptr %ndarray, ptr %args, i64 %count) nounwind {
  %array = load ptr, ptr %args
  %is_array = call i1 @is_array(ptr %array, ptr %ndarray)
  br i1 %is_array, label %header, label %no
header:
  %flags.at = getelementptr %Array, ptr %array, i32 0, i32 8
  %flags = load i32, ptr %flags.at
  %aligned.bit = and i32 %flags, 256
  %is_aligned = icmp ne i32 %aligned.bit, 0
  %rank.at = getelementptr %Array, ptr %array, i32 0, i32 3
  %rank.32 = load i32, ptr %rank.at
  %rank = sext i32 %rank.32 to i64
  %numbers = sub i64 %count, 2
  %twice = shl i64 %rank, 1
  %same_rank = icmp eq i64 %numbers, %twice
  %may_match = and i1 %same_rank, %is_aligned
  %extents.at = getelementptr %Array, ptr %array, i32 0, i32 4
  %extents = load ptr, ptr %extents.at
  %strides.at = getelementptr %Array, ptr %array, i32 0, i32 5
  %strides = load ptr, ptr %strides.at
  %given_extents = getelementptr ptr, ptr %args, i64 2
  %given_strides = getelementptr ptr, ptr %given_extents, i64 %rank
  br i1 %may_match, label %axes, label %no
axes:
  %axis = phi i64 [0, %header], [%axis.next, %next]
  %finished = icmp eq i64 %axis, %rank
  br i1 %finished, label %element, label %extent
extent:
  %length.at = getelementptr i64, ptr %extents, i64 %axis
  %length = load i64, ptr %length.at
  %given_length.at = getelementptr i64, ptr %given_extents, i64 %axis
  %given_length = load i64, ptr %given_length.at
  %same_length = icmp eq i64 %length, %given_length
  br i1 %same_length, label %has_stride, label %no
has_stride:
  %is_long = icmp sgt i64 %length, 1
  br i1 %is_long, label %stride, label %next
stride:
  %step.at = getelementptr i64, ptr %strides, i64 %axis
  %step = load i64, ptr %step.at
  %given_step.at = getelementptr i64, ptr %given_strides, i64 %axis
  %given_step = load i64, ptr %given_step.at
  %same_step = icmp eq i64 %step, %given_step
  br i1 %same_step, label %next, label %no
next:
  %axis.next = add i64 %axis, 1
  br label %axes
element:
  %dtype.at = getelementptr %Array, ptr %array, i32 0, i32 7
  %dtype = load ptr, ptr %dtype.at
  %wanted.at = getelementptr ptr, ptr %args, i64 1
  %wanted = load ptr, ptr %wanted.at
  ; 2 is Py_EQ.
  %answer.32 = call i32 @PyObject_RichCompareBool(ptr %dtype, ptr %wanted, i32 2)
  %answer = sext i32 %answer.32 to i64
  ret i64 %answer
no:
  ret i64 0
}

define internal i1 @is_array(ptr %object, ptr %ndarray) nounwind {
  %type.at = getelementptr %Array, ptr %object, i32 0, i32 1
  %type = load ptr, ptr %type.at
  %is_exact = icmp eq ptr %type, %ndarray
  br i1 %is_exact, label %yes, label %ask
yes:
  ret i1 true
ask:
  %answer = call i32 @PyType_IsSubtype(ptr %type, ptr %ndarray)
  %is_subtype = icmp ne i32 %answer, 0
  ret i1 %is_subtype
}

; are_apart(written, *others): whether `written` lies in NumPy's own memory, and so in no mapped
; file, and each of the others lies wholly before or after it.
define i64 @are_apart(ptr %ndarray, ptr %args, i64 %count) nounwind {
  %written = load ptr, ptr %args
  br label %owners
owners:
  %owner = phi ptr [%written, %0], [%base, %up]
  %is_owner_array = call i1 @is_array(ptr %owner, ptr %ndarray)
  br i1 %is_owner_array, label %up, label %no
up:
  %base.at = getelementptr %Array, ptr %owner, i32 0, i32 6
  %base = load ptr, ptr %base.at
  %is_last = icmp eq ptr %base, null
  br i1 %is_last, label %own, label %owners
own:
  %bounds = call { i64, i64 } @bounds(ptr %written)
  %low = extractvalue { i64, i64 } %bounds, 0
  %high = extractvalue { i64, i64 } %bounds, 1
  br label %others
others:
  %n = phi i64 [1, %own], [%n.next, %compare]
  %finished = icmp eq i64 %n, %count
  br i1 %finished, label %yes, label %type
type:
  %other.at = getelementptr ptr, ptr %args, i64 %n
  %other = load ptr, ptr %other.at
  %is_array = call i1 @is_array(ptr %other, ptr %ndarray)
  br i1 %is_array, label %compare, label %no
compare:
  %other.bounds = call { i64, i64 } @bounds(ptr %other)
  %other.low = extractvalue { i64, i64 } %other.bounds, 0
  %other.high = extractvalue { i64, i64 } %other.bounds, 1
  %is_before = icmp ule i64 %other.high, %low
  %is_after = icmp uge i64 %other.low, %high
  %is_apart = or i1 %is_before, %is_after
  %n.next = add i64 %n, 1
  br i1 %is_apart, label %others, label %no
yes:
  ret i64 1
no:
  ret i64 0
}

; The address of an array's first byte, and that after its last. An empty array may give anything.
define internal { i64, i64 } @bounds(ptr %array) nounwind {
  %data.at = getelementptr %Array, ptr %array, i32 0, i32 2
  %data = load i64, ptr %data.at
  %rank.at = getelementptr %Array, ptr %array, i32 0, i32 3
  %rank.32 = load i32, ptr %rank.at
  %rank = sext i32 %rank.32 to i64
  %extents.at = getelementptr %Array, ptr %array, i32 0, i32 4
  %extents = load ptr, ptr %extents.at
  %strides.at = getelementptr %Array, ptr %array, i32 0, i32 5
  %strides = load ptr, ptr %strides.at
  %dtype.at = getelementptr %Array, ptr %array, i32 0, i32 7
  %dtype = load ptr, ptr %dtype.at
  %size.at = getelementptr %DType, ptr %dtype, i32 0, i32 1
  %size = load i64, ptr %size.at
  %end = add i64 %data, %size
  br label %axes
axes:
  %axis = phi i64 [0, %0], [%axis.next, %widen]
  %low = phi i64 [%data, %0], [%low.next, %widen]
  %high = phi i64 [%end, %0], [%high.next, %widen]
  %finished = icmp eq i64 %axis, %rank
  br i1 %finished, label %done, label %widen
widen:
  %length.at = getelementptr i64, ptr %extents, i64 %axis
  %length = load i64, ptr %length.at
  %step.at = getelementptr i64, ptr %strides, i64 %axis
  %step = load i64, ptr %step.at
  %last = sub i64 %length, 1
  %reach = mul i64 %last, %step
  %down = call i64 @llvm.smin.i64(i64 %reach, i64 0)
  %up = call i64 @llvm.smax.i64(i64 %reach, i64 0)
  %low.next = add i64 %low, %down
  %high.next = add i64 %high, %up
  %axis.next = add i64 %axis, 1
  br label %axes
done:
  %half = insertvalue { i64, i64 } poison, i64 %low, 0
  %both = insertvalue { i64, i64 } %half, i64 %high, 1
  ret { i64, i64 } %both
}
