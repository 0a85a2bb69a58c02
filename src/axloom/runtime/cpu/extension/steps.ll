; Follows tables of steps, each of which `steps.py` has made of a Python function.

%Table = type {
  ptr,  ; 0 steps
  ptr,  ; 1 what the cells hold at first. Cell 0 is for `args`, and cell 1 for `kwargs`.
  i64,  ; 2 how many cells
  i64   ; 3 how many references the steps may come to own
}
%Step = type {
  ptr,        ; 0 a C function of up to four integers or pointers, or null to copy an operand
  [4 x i64],  ; 1 the cells of the operands
  i64,        ; 2 whether a copy is of the operand's type, or a call's second operand is an address
  i64,        ; 3 the bits of a call's result that count
  i64,        ; 4 what those are if it fails
  i64,        ; 5 the step to go to then
  i64,        ; 6 1 if the result is a new reference, or else 0
  i64,        ; 7 the cell for the result
  i64,        ; 8 a cell to compare the result with
  i64,        ; 9 when to jump: 0 if they differ, 1 if they are equal, and 2 never
  i64         ; 10 the step to jump to, or -1 to return the result
}

; follow(*args, **kwargs), where `self` is (miss, otherwise, *tables). It gives the first result
; of a table that is not `miss`, or else calls `otherwise`. A table starts with the bytes of a Table.
define ptr @follow(ptr %self, ptr %args, ptr %kwargs) nounwind {
  %miss = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %count = call i64 @PyTuple_Size(ptr %self)
  ; Nothing else would run a signal's handler if the caller is a loop in C, such as `map`.
  %status = call i32 @PyErr_CheckSignals()
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %each, label %fail
fail:
  ret ptr null
each:
  %n = phi i64 [2, %0], [%n.next, %next]
  %finished = icmp eq i64 %n, %count
  br i1 %finished, label %decline, label %try
try:
  %pair = call ptr @PyTuple_GetItem(ptr %self, i64 %n)
  %bytes = call ptr @PyTuple_GetItem(ptr %pair, i64 0)
  %table = call ptr @PyBytes_AsString(ptr %bytes)
  %result = call ptr @follow_table(ptr %table, ptr %args, ptr %kwargs)
  %has_missed = icmp eq ptr %result, %miss
  br i1 %has_missed, label %next, label %done
next:
  call void @Py_DecRef(ptr %result)
  %n.next = add i64 %n, 1
  br label %each
done:
  ret ptr %result
decline:
  %otherwise = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %other_result = call ptr @PyObject_Call(ptr %otherwise, ptr %args, ptr %kwargs)
  ret ptr %other_result
}

; A new reference to the result, or null. The references that it owns are stacked after the cells.
define internal ptr @follow_table(ptr %table, ptr %args, ptr %kwargs) nounwind noinline {
  %stack = alloca [256 x i64], align 64
  %count.at = getelementptr %Table, ptr %table, i32 0, i32 2
  %count = load i64, ptr %count.at
  %most.at = getelementptr %Table, ptr %table, i32 0, i32 3
  %most = load i64, ptr %most.at
  %words = add i64 %count, %most
  %fits = icmp ult i64 %words, 256
  br i1 %fits, label %fill, label %allocate
allocate:
  %bytes = shl i64 %words, 3
  %padded = add i64 %bytes, 8
  %heap = call ptr @PyMem_Malloc(i64 %padded)
  %has_none = icmp eq ptr %heap, null
  br i1 %has_none, label %no_memory, label %fill
no_memory:
  %nothing = call ptr @PyErr_NoMemory()
  ret ptr %nothing
fill:
  %cells = phi ptr [%stack, %0], [%heap, %allocate]
  %first.at = getelementptr %Table, ptr %table, i32 0, i32 1
  %first = load ptr, ptr %first.at
  %size = shl i64 %count, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %cells, ptr %first, i64 %size, i1 false)
  store ptr %args, ptr %cells
  %empty.at = getelementptr ptr, ptr %first, i64 1
  %empty = load ptr, ptr %empty.at
  %has_no_keywords = icmp eq ptr %kwargs, null
  %keywords = select i1 %has_no_keywords, ptr %empty, ptr %kwargs
  %keywords.at = getelementptr ptr, ptr %cells, i64 1
  store ptr %keywords, ptr %keywords.at
  %bottom = getelementptr i64, ptr %cells, i64 %count
  %steps = load ptr, ptr %table
  br label %take
take:
  %step = phi ptr [%steps, %fill], [%following, %next], [%target, %go]
  %top = phi ptr [%bottom, %fill], [%top.new, %next], [%top.kept, %go]
  %a.cell.at = getelementptr %Step, ptr %step, i32 0, i32 1, i32 0
  %a.cell = load i64, ptr %a.cell.at
  %a.at = getelementptr i64, ptr %cells, i64 %a.cell
  %a = load i64, ptr %a.at
  %is_indirect.at = getelementptr %Step, ptr %step, i32 0, i32 2
  %is_indirect.64 = load i64, ptr %is_indirect.at
  %is_indirect = icmp ne i64 %is_indirect.64, 0
  %function = load ptr, ptr %step
  %is_copy = icmp eq ptr %function, null
  br i1 %is_copy, label %copy, label %call
copy:
  %object = inttoptr i64 %a to ptr
  %type.at = getelementptr %Array, ptr %object, i32 0, i32 1
  %source = select i1 %is_indirect, ptr %type.at, ptr %a.at
  %copied = load i64, ptr %source
  br label %test
call:
  %b.cell.at = getelementptr %Step, ptr %step, i32 0, i32 1, i32 1
  %b.cell = load i64, ptr %b.cell.at
  %b.at = getelementptr i64, ptr %cells, i64 %b.cell
  %b.value = load i64, ptr %b.at
  %b.address = ptrtoint ptr %b.at to i64
  %b = select i1 %is_indirect, i64 %b.address, i64 %b.value
  %c.cell.at = getelementptr %Step, ptr %step, i32 0, i32 1, i32 2
  %c.cell = load i64, ptr %c.cell.at
  %c.at = getelementptr i64, ptr %cells, i64 %c.cell
  %c = load i64, ptr %c.at
  %d.cell.at = getelementptr %Step, ptr %step, i32 0, i32 1, i32 3
  %d.cell = load i64, ptr %d.cell.at
  %d.at = getelementptr i64, ptr %cells, i64 %d.cell
  %d = load i64, ptr %d.at
  ; In every 64-bit convention, a function ignores the registers of arguments that it lacks.
  %register = call i64 %function(i64 %a, i64 %b, i64 %c, i64 %d)
  %mask.at = getelementptr %Step, ptr %step, i32 0, i32 3
  %mask = load i64, ptr %mask.at
  %returned = and i64 %register, %mask
  %failure.at = getelementptr %Step, ptr %step, i32 0, i32 4
  %failure = load i64, ptr %failure.at
  %has_failed = icmp eq i64 %returned, %failure
  br i1 %has_failed, label %handle, label %own
handle:
  %handler.at = getelementptr %Step, ptr %step, i32 0, i32 5
  %handler = load i64, ptr %handler.at
  br label %go
own:
  store i64 %returned, ptr %top
  %owns.at = getelementptr %Step, ptr %step, i32 0, i32 6
  %owns = load i64, ptr %owns.at
  %top.raised = getelementptr i64, ptr %top, i64 %owns
  br label %test
test:
  %result = phi i64 [%copied, %copy], [%returned, %own]
  %top.new = phi ptr [%top, %copy], [%top.raised, %own]
  %result.cell.at = getelementptr %Step, ptr %step, i32 0, i32 7
  %result.cell = load i64, ptr %result.cell.at
  %result.at = getelementptr i64, ptr %cells, i64 %result.cell
  store i64 %result, ptr %result.at
  %other.cell.at = getelementptr %Step, ptr %step, i32 0, i32 8
  %other.cell = load i64, ptr %other.cell.at
  %other.at = getelementptr i64, ptr %cells, i64 %other.cell
  %other = load i64, ptr %other.at
  %are_equal = icmp eq i64 %result, %other
  %outcome = zext i1 %are_equal to i64
  %when.at = getelementptr %Step, ptr %step, i32 0, i32 9
  %when = load i64, ptr %when.at
  %jumps = icmp eq i64 %outcome, %when
  br i1 %jumps, label %jump, label %next
next:
  %following = getelementptr %Step, ptr %step, i64 1
  br label %take
jump:
  %wanted.at = getelementptr %Step, ptr %step, i32 0, i32 10
  %wanted = load i64, ptr %wanted.at
  %returns = icmp slt i64 %wanted, 0
  br i1 %returns, label %return, label %go
go:
  %position = phi i64 [%handler, %handle], [%wanted, %jump]
  %top.kept = phi ptr [%top, %handle], [%top.new, %jump]
  %target = getelementptr %Step, ptr %steps, i64 %position
  br label %take
return:
  %value = inttoptr i64 %result to ptr
  call void @Py_IncRef(ptr %value)
  br label %unstack
unstack:
  %above = phi ptr [%top.new, %return], [%held.at, %release]
  %is_empty = icmp eq ptr %above, %bottom
  br i1 %is_empty, label %free, label %release
release:
  %held.at = getelementptr ptr, ptr %above, i64 -1
  %held = load ptr, ptr %held.at
  call void @Py_DecRef(ptr %held)
  br label %unstack
free:
  br i1 %fits, label %done, label %free_heap
free_heap:
  call void @PyMem_Free(ptr %cells)
  br label %done
done:
  ret ptr %value
}

; A new reference to the exception that is set, which is then set no longer.
define ptr @take_error() nounwind {
  %type.at = alloca ptr
  %error.at = alloca ptr
  %traceback.at = alloca ptr
  call void @PyErr_Fetch(ptr %type.at, ptr %error.at, ptr %traceback.at)
  call void @PyErr_NormalizeException(ptr %type.at, ptr %error.at, ptr %traceback.at)
  %type = load ptr, ptr %type.at
  %error = load ptr, ptr %error.at
  %traceback = load ptr, ptr %traceback.at
  %has_no_traceback = icmp eq ptr %traceback, null
  br i1 %has_no_traceback, label %done, label %attach
attach:
  call i32 @PyException_SetTraceback(ptr %error, ptr %traceback)
  br label %done
done:
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %traceback)
  ret ptr %error
}
