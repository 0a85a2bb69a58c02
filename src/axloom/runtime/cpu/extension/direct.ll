; Allocates a program's outputs and launches it. `direct.py` fills in the tables.

%Call = type {
  ptr,  ; 0 ndarray
  ptr,  ; 1 a function that gives the thread count, or null if one thread does all
  i64,  ; 2 the count that the words are for
  i64,  ; 3 whether to release the GIL
  ptr,  ; 4 `launch`, of launcher.ll
  ptr,  ; 5 for a fault: f(status, address, outputs)(*inputs) raises its error
  i64,  ; 6 how many inputs
  i64,  ; 7 how many outputs
  ptr,  ; 8 an Allocation for each output
  ptr,  ; 9 an Allocation for the working memory, or null if the stack holds it
  i64,  ; 10 how many words the working memory starts with
  ptr   ; 11 a Word for each. They make a Run of launcher.ll, and then its slots.
}
%Word = type { i64, i64 }  ; a `Base` of direct.py, and a value, an offset or a position
%Allocation = type {
  ptr,  ; 0 a function that gives the array, where this code cannot
  ptr,  ; 1 dtype
  i64,  ; 2 rank
  ptr,  ; 3 extents
  ptr,  ; 4 strides, or null if the array owns its data
  i64,  ; 5 if it does, whether it is in Fortran order
  ptr   ; 6 the Blocks to take it from, or null
}
%Blocks = type {
  ptr,  ; 0 the pool's dict of blocks by size
  ptr,  ; 1 the key in that
  ptr,  ; 2 a function that tells whether Python code is in the pool
  ptr,  ; 3 False
  ptr,  ; 4 the name of the attribute that holds a block's memory
  ptr,  ; 5 that array's dtype
  i64   ; 6 its length
}

; run(sizes, *inputs), where `self` is (tables, otherwise). It makes the call that `tables[sizes]`
; describes, which is a tuple that starts with the bytes of a Call. It leaves any other call to
; `otherwise`.
define ptr @run(ptr %self, ptr %args, i64 %count) nounwind {
  %has_sizes = icmp sgt i64 %count, 0
  br i1 %has_sizes, label %look, label %decline
look:
  %sizes = load ptr, ptr %args
  %inputs = getelementptr ptr, ptr %args, i64 1
  %given = sub i64 %count, 1
  %tables = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %table = call ptr @PyDict_GetItemWithError(ptr %tables, ptr %sizes)
  %is_missing = icmp eq ptr %table, null
  br i1 %is_missing, label %unless_failed, label %found
found:
  ; Another thread may drop the table while this one uses it.
  call void @Py_IncRef(ptr %table)
  %bytes = call ptr @PyTuple_GetItem(ptr %table, i64 0)
  %call = call ptr @PyBytes_AsString(ptr %bytes)
  %serves = call i1 @serves(ptr %call, ptr %inputs, i64 %given)
  br i1 %serves, label %make, label %let_go
make:
  %outputs = call ptr @make_call(ptr %call, ptr %inputs, i64 %given)
  call void @Py_DecRef(ptr %table)
  ret ptr %outputs
let_go:
  call void @Py_DecRef(ptr %table)
  br label %unless_failed
unless_failed:
  %error = call ptr @PyErr_Occurred()
  %is_fine = icmp eq ptr %error, null
  br i1 %is_fine, label %decline, label %fail
fail:
  ret ptr null
decline:
  %otherwise = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %result = call ptr @PyObject_Vectorcall(ptr %otherwise, ptr %args, i64 %count, ptr null)
  ret ptr %result
}

; Whether the thread count is the table's, and the inputs are arrays. If not, an error may be set.
define internal i1 @serves(ptr %call, ptr %inputs, i64 %given) nounwind {
  %ndarray = load ptr, ptr %call
  %counter.at = getelementptr %Call, ptr %call, i32 0, i32 1
  %counter = load ptr, ptr %counter.at
  %is_serial = icmp eq ptr %counter, null
  br i1 %is_serial, label %length, label %ask
ask:
  %answer = call ptr @PyObject_CallNoArgs(ptr %counter)
  %has_failed = icmp eq ptr %answer, null
  br i1 %has_failed, label %no, label %threads
threads:
  %now = call i64 @PyLong_AsSsize_t(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  %then.at = getelementptr %Call, ptr %call, i32 0, i32 2
  %then = load i64, ptr %then.at
  %same_threads = icmp eq i64 %now, %then
  br i1 %same_threads, label %length, label %no
length:
  %wanted.at = getelementptr %Call, ptr %call, i32 0, i32 6
  %wanted = load i64, ptr %wanted.at
  %same_length = icmp eq i64 %given, %wanted
  br i1 %same_length, label %each, label %no
each:
  %n = phi i64 [0, %length], [%n.next, %type]
  %finished = icmp eq i64 %n, %wanted
  br i1 %finished, label %yes, label %type
type:
  %input.at = getelementptr ptr, ptr %inputs, i64 %n
  %input = load ptr, ptr %input.at
  %is_array = call i1 @is_array(ptr %input, ptr %ndarray)
  %n.next = add i64 %n, 1
  br i1 %is_array, label %each, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; A new tuple of the outputs, or null. All is allocated before any kernel can write to an input.
; The frame is smaller than a page, beyond which Windows would need it probed.
define internal ptr @make_call(ptr %call, ptr %inputs, i64 %given) nounwind {
  %stack = alloca [3072 x i8], align 64
  %ndarray = load ptr, ptr %call
  %count.at = getelementptr %Call, ptr %call, i32 0, i32 7
  %count = load i64, ptr %count.at
  %allocations.at = getelementptr %Call, ptr %call, i32 0, i32 8
  %allocations = load ptr, ptr %allocations.at
  %outputs = call ptr @PyTuple_New(i64 %count)
  %has_no_tuple = icmp eq ptr %outputs, null
  br i1 %has_no_tuple, label %fail, label %each
each:
  %n = phi i64 [0, %0], [%n.next, %keep]
  %finished = icmp eq i64 %n, %count
  br i1 %finished, label %memory, label %allocate
allocate:
  %allocation = getelementptr %Allocation, ptr %allocations, i64 %n
  %output = call ptr @allocate(ptr %allocation, ptr %ndarray)
  %has_no_output = icmp eq ptr %output, null
  br i1 %has_no_output, label %fail, label %keep
keep:
  call i32 @PyTuple_SetItem(ptr %outputs, i64 %n, ptr %output)
  %n.next = add i64 %n, 1
  br label %each
memory:
  %stack.address = ptrtoint ptr %stack to i64
  %working.at = getelementptr %Call, ptr %call, i32 0, i32 9
  %working = load ptr, ptr %working.at
  %fits_the_stack = icmp eq ptr %working, null
  br i1 %fits_the_stack, label %start, label %heap
heap:
  %array = call ptr @allocate(ptr %working, ptr %ndarray)
  %has_no_array = icmp eq ptr %array, null
  br i1 %has_no_array, label %fail, label %align
align:
  %heap.address = call i64 @aligned_data_of(ptr %array)
  br label %start
start:
  %holder = phi ptr [null, %memory], [%array, %align]
  %address = phi i64 [%stack.address, %memory], [%heap.address, %align]
  call void @write_words(ptr %call, i64 %address, ptr %inputs, ptr %outputs)
  %status = call i64 @launch_from(ptr %call, i64 %address)
  %is_fine = icmp eq i64 %status, 0
  br i1 %is_fine, label %done, label %fault
done:
  call void @Py_DecRef(ptr %holder)
  ret ptr %outputs
fault:
  %raiser.at = getelementptr %Call, ptr %call, i32 0, i32 5
  %raiser = load ptr, ptr %raiser.at
  %bound = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
      ptr %raiser, ptr @FAULT_FORMAT, i64 %status, i64 %address, ptr %outputs)
  %is_unbound = icmp eq ptr %bound, null
  br i1 %is_unbound, label %let_go, label %raise
raise:
  %nothing = call ptr @PyObject_Vectorcall(ptr %bound, ptr %inputs, i64 %given, ptr null)
  call void @Py_DecRef(ptr %nothing)
  call void @Py_DecRef(ptr %bound)
  br label %let_go
let_go:
  call void @Py_DecRef(ptr %holder)
  br label %fail
fail:
  call void @Py_DecRef(ptr %outputs)
  ret ptr null
}

@FAULT_FORMAT = internal constant [4 x i8] c"nnO\00"

define internal void @write_words(ptr %call, i64 %address, ptr %inputs, ptr %outputs) nounwind {
  %memory = inttoptr i64 %address to ptr
  %count.at = getelementptr %Call, ptr %call, i32 0, i32 10
  %count = load i64, ptr %count.at
  %words.at = getelementptr %Call, ptr %call, i32 0, i32 11
  %words = load ptr, ptr %words.at
  br label %each
each:
  %n = phi i64 [0, %0], [%n.next, %write]
  %base.at = getelementptr %Word, ptr %words, i64 %n, i32 0
  %base = load i64, ptr %base.at
  %value.at = getelementptr %Word, ptr %words, i64 %n, i32 1
  %value = load i64, ptr %value.at
  %is_array = icmp uge i64 %base, 2
  br i1 %is_array, label %which, label %number
which:
  %is_input = icmp eq i64 %base, 2
  br i1 %is_input, label %input, label %output
input:
  %given.at = getelementptr ptr, ptr %inputs, i64 %value
  %given = load ptr, ptr %given.at
  br label %array
output:
  %made = call ptr @PyTuple_GetItem(ptr %outputs, i64 %value)
  br label %array
array:
  %item = phi ptr [%given, %input], [%made, %output]
  %data.at = getelementptr %Array, ptr %item, i32 0, i32 2
  %data = load i64, ptr %data.at
  br label %write
number:
  %shift = mul i64 %base, %address
  %shifted = add i64 %shift, %value
  br label %write
write:
  %word = phi i64 [%data, %array], [%shifted, %number]
  %word.at = getelementptr i64, ptr %memory, i64 %n
  store i64 %word, ptr %word.at
  %n.next = add i64 %n, 1
  %finished = icmp eq i64 %n.next, %count
  br i1 %finished, label %done, label %each
done:
  ret void
}

define internal i64 @launch_from(ptr %call, i64 %address) nounwind {
  %run = inttoptr i64 %address to ptr
  %launch.at = getelementptr %Call, ptr %call, i32 0, i32 4
  %launch = load ptr, ptr %launch.at
  %releases.at = getelementptr %Call, ptr %call, i32 0, i32 3
  %releases = load i64, ptr %releases.at
  %is_brief = icmp eq i64 %releases, 0
  br i1 %is_brief, label %brief, label %long
brief:
  %status = call i64 %launch(ptr %run)
  ret i64 %status
long:
  %thread = call ptr @PyEval_SaveThread()
  %late_status = call i64 %launch(ptr %run)
  call void @PyEval_RestoreThread(ptr %thread)
  ret i64 %late_status
}

; A new array, or null. NumPy's functions take over the references to the dtype and to the base,
; even when they fail.
define internal ptr @allocate(ptr %allocation, ptr %ndarray) nounwind {
  %dtype.at = getelementptr %Allocation, ptr %allocation, i32 0, i32 1
  %dtype = load ptr, ptr %dtype.at
  %rank.at = getelementptr %Allocation, ptr %allocation, i32 0, i32 2
  %rank.64 = load i64, ptr %rank.at
  %rank = trunc i64 %rank.64 to i32
  %extents.at = getelementptr %Allocation, ptr %allocation, i32 0, i32 3
  %extents = load ptr, ptr %extents.at
  %strides.at = getelementptr %Allocation, ptr %allocation, i32 0, i32 4
  %strides = load ptr, ptr %strides.at
  %owns_its_data = icmp eq ptr %strides, null
  br i1 %owns_its_data, label %own, label %view
own:
  %order.at = getelementptr %Allocation, ptr %allocation, i32 0, i32 5
  %order.64 = load i64, ptr %order.at
  %order = trunc i64 %order.64 to i32
  call void @Py_IncRef(ptr %dtype)
  %fresh = call ptr @PyArray_NewFromDescr(
      ptr %ndarray, ptr %dtype, i32 %rank, ptr %extents, ptr null, ptr null, i32 %order, ptr null)
  ret ptr %fresh
view:
  %blocks.at = getelementptr %Allocation, ptr %allocation, i32 0, i32 6
  %blocks = load ptr, ptr %blocks.at
  %is_unpooled = icmp eq ptr %blocks, null
  br i1 %is_unpooled, label %in_python, label %pool
pool:
  %memory = call ptr @unused_memory(ptr %blocks, ptr %ndarray)
  %has_none = icmp eq ptr %memory, null
  br i1 %has_none, label %in_python, label %recycle
recycle:
  %address = call i64 @aligned_data_of(ptr %memory)
  %data = inttoptr i64 %address to ptr
  call void @Py_IncRef(ptr %dtype)
  ; 1024 is the flag for a writeable array.
  %array = call ptr @PyArray_NewFromDescr(
      ptr %ndarray, ptr %dtype, i32 %rank, ptr %extents, ptr %strides, ptr %data, i32 1024, ptr null)
  %has_no_array = icmp eq ptr %array, null
  br i1 %has_no_array, label %fail, label %attach
attach:
  %status = call i32 @PyArray_SetBaseObject(ptr %array, ptr %memory)
  %is_attached = icmp eq i32 %status, 0
  br i1 %is_attached, label %done, label %fail
done:
  ret ptr %array
fail:
  %held = phi ptr [%memory, %recycle], [%array, %attach]
  call void @Py_DecRef(ptr %held)
  ret ptr null
in_python:
  %allocator = load ptr, ptr %allocation
  %made = call ptr @PyObject_CallNoArgs(ptr %allocator)
  ret ptr %made
}

; A new reference to the memory of an intact block, among the last eight that the pool gave out.
; Or else null, with no error set. No Python code runs here, so no other thread can.
define internal ptr @unused_memory(ptr %blocks, ptr %ndarray) nounwind {
  %by_size = load ptr, ptr %blocks
  %key.at = getelementptr %Blocks, ptr %blocks, i32 0, i32 1
  %key = load ptr, ptr %key.at
  %queue = call ptr @PyDict_GetItemWithError(ptr %by_size, ptr %key)
  %has_no_queue = icmp eq ptr %queue, null
  br i1 %has_no_queue, label %none, label %ask
ask:
  ; A thread that was stopped inside the pool may have chosen a block that it does not yet hold.
  %asker.at = getelementptr %Blocks, ptr %blocks, i32 0, i32 2
  %asker = load ptr, ptr %asker.at
  %answer = call ptr @PyObject_CallNoArgs(ptr %asker)
  %false.at = getelementptr %Blocks, ptr %blocks, i32 0, i32 3
  %false = load ptr, ptr %false.at
  %is_quiet = icmp eq ptr %answer, %false
  call void @Py_DecRef(ptr %answer)
  br i1 %is_quiet, label %search, label %none
search:
  %length = call i64 @PySequence_Size(ptr %queue)
  %eighth = sub i64 %length, 8
  %first = call i64 @llvm.smax.i64(i64 %eighth, i64 0)
  %name.at = getelementptr %Blocks, ptr %blocks, i32 0, i32 4
  %name = load ptr, ptr %name.at
  br label %each
each:
  %end = phi i64 [%length, %search], [%n, %next]
  %is_any_left = icmp sgt i64 %end, %first
  br i1 %is_any_left, label %get, label %none
get:
  %n = sub i64 %end, 1
  %block = call ptr @PySequence_GetItem(ptr %queue, i64 %n)
  %has_no_block = icmp eq ptr %block, null
  br i1 %has_no_block, label %none, label %open
open:
  %memory = call ptr @PyObject_GetAttr(ptr %block, ptr %name)
  call void @Py_DecRef(ptr %block)
  %has_no_memory = icmp eq ptr %memory, null
  br i1 %has_no_memory, label %none, label %check
check:
  %is_intact = call i1 @is_intact(ptr %memory, ptr %blocks)
  br i1 %is_intact, label %found, label %next
next:
  call void @Py_DecRef(ptr %memory)
  br label %each
found:
  ret ptr %memory
none:
  call void @PyErr_Clear()
  ret ptr null
}

; Whether only its block and the caller refer to `memory`, which is as it was made.
define internal i1 @is_intact(ptr %memory, ptr %blocks) nounwind {
  %references = load i32, ptr %memory
  %is_unused = icmp eq i32 %references, 2
  %rank.at = getelementptr %Array, ptr %memory, i32 0, i32 3
  %rank = load i32, ptr %rank.at
  %is_vector = icmp eq i32 %rank, 1
  %is_worth_a_look = and i1 %is_unused, %is_vector
  br i1 %is_worth_a_look, label %look, label %no
look:
  %extents.at = getelementptr %Array, ptr %memory, i32 0, i32 4
  %extents = load ptr, ptr %extents.at
  %length = load i64, ptr %extents
  %first_length.at = getelementptr %Blocks, ptr %blocks, i32 0, i32 6
  %first_length = load i64, ptr %first_length.at
  %same_length = icmp eq i64 %length, %first_length
  %dtype.at = getelementptr %Array, ptr %memory, i32 0, i32 7
  %dtype = load ptr, ptr %dtype.at
  %first_dtype.at = getelementptr %Blocks, ptr %blocks, i32 0, i32 5
  %first_dtype = load ptr, ptr %first_dtype.at
  %same_dtype = icmp eq ptr %dtype, %first_dtype
  ; 1281 has the flags for a writeable, aligned array in C order.
  %flags.at = getelementptr %Array, ptr %memory, i32 0, i32 8
  %flags = load i32, ptr %flags.at
  %needed = and i32 %flags, 1281
  %same_flags = icmp eq i32 %needed, 1281
  %same_size = and i1 %same_length, %same_dtype
  %same = and i1 %same_size, %same_flags
  ret i1 %same
no:
  ret i1 false
}

define internal i64 @aligned_data_of(ptr %array) nounwind {
  %data.at = getelementptr %Array, ptr %array, i32 0, i32 2
  %data = load i64, ptr %data.at
  %beyond = add i64 %data, 63
  %aligned = and i64 %beyond, -64
  ret i64 %aligned
}
