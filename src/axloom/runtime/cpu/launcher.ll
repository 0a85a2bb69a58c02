; Runs a segment's kernels in one parallel region. `launcher.py` fills in the tables, and appends
; @pause.

%Run = type {
  ptr,  ; 0 steps
  i64,  ; 1 how many
  ptr,  ; 2 slots
  ptr,  ; 3 scratch
  i64,  ; 4 bytes of it for each thread
  ptr,  ; 5 counters: a cache line for each step and thread, with tasks taken and arrivals
  i64,  ; 6 threads wanted
  i64,  ; 7 status: 0, or 256 * step + fault
  ptr,  ; 8 GOMP_parallel
  ptr,  ; 9 GOMP_barrier
  ptr,  ; 10 omp_get_thread_num
  ptr,  ; 11 omp_get_num_threads
  ptr,  ; 12 `is_at_hand` of threads.ll, or null
  i64   ; 13 whether the call is short: too short to repay waking a thread
}
; Code, arguments, and a `Team` and an `Ahead` of `launcher.py`.
%Step = type { ptr, ptr, i64, i64, i64, i64, i64, i64, ptr }
%Worker = type {
  ptr,  ; 0 claim
  ptr,  ; 1 the step's counters
  i64,  ; 2 team size
  i64,  ; 3 the thread whose share it is taking tasks from
  i64,  ; 4 shares left to try
  i64,  ; 5 the next task of those that it has taken
  i64   ; 6 the end of those
}

define i64 @launch(ptr %run) nounwind {
  %status = getelementptr %Run, ptr %run, i32 0, i32 7
  store i64 0, ptr %status
  %count.at = getelementptr %Run, ptr %run, i32 0, i32 1
  %count = load i64, ptr %count.at
  %counters.at = getelementptr %Run, ptr %run, i32 0, i32 5
  %counters = load ptr, ptr %counters.at
  %threads.at = getelementptr %Run, ptr %run, i32 0, i32 6
  %threads = load i64, ptr %threads.at
  %lines = mul i64 %count, %threads
  br label %clear
clear:
  %line = phi i64 [0, %0], [%line.next, %clear]
  %counter = getelementptr [8 x i64], ptr %counters, i64 %line
  store <2 x i64> zeroinitializer, ptr %counter, align 8
  %line.next = add i64 %line, 1
  %cleared = icmp uge i64 %line.next, %lines
  br i1 %cleared, label %start, label %clear
start:
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %serial, label %length
length:
  %short.at = getelementptr %Run, ptr %run, i32 0, i32 13
  %short = load i64, ptr %short.at
  %is_short = icmp ne i64 %short, 0
  br i1 %is_short, label %can_ask, label %parallel
can_ask:
  %asker.at = getelementptr %Run, ptr %run, i32 0, i32 12
  %asker = load ptr, ptr %asker.at
  %is_unknown = icmp eq ptr %asker, null
  br i1 %is_unknown, label %serial, label %ask
ask:
  %answer = call i32 %asker()
  %is_at_hand = icmp ne i32 %answer, 0
  br i1 %is_at_hand, label %parallel, label %serial
serial:
  call void @run_steps(ptr %run, i64 0, i64 1)
  br label %done
parallel:
  %fork.at = getelementptr %Run, ptr %run, i32 0, i32 8
  %fork = load ptr, ptr %fork.at
  %threads.32 = trunc i64 %threads to i32
  call void %fork(ptr @team_member, ptr %run, i32 %threads.32, i32 0)
  br label %done
done:
  %result = load i64, ptr %status
  ret i64 %result
}

; OpenMP may grant fewer threads than were asked for, so each asks how many there are.
define internal void @team_member(ptr %run) nounwind {
  %number.at = getelementptr %Run, ptr %run, i32 0, i32 10
  %get_number = load ptr, ptr %number.at
  %number.32 = call i32 %get_number()
  %number = zext i32 %number.32 to i64
  %team.at = getelementptr %Run, ptr %run, i32 0, i32 11
  %get_team = load ptr, ptr %team.at
  %team.32 = call i32 %get_team()
  %team = zext i32 %team.32 to i64
  call void @run_steps(ptr %run, i64 %number, i64 %team)
  ret void
}

; After a fault no further kernel runs, but every thread still meets every barrier.
define internal void @run_steps(ptr %run, i64 %thread, i64 %threads) nounwind {
  %worker = alloca %Worker
  store ptr @claim, ptr %worker
  %fetched = alloca [2 x i64]
  store [2 x i64] zeroinitializer, ptr %fetched
  %steps = load ptr, ptr %run
  %count.at = getelementptr %Run, ptr %run, i32 0, i32 1
  %count = load i64, ptr %count.at
  %slots.at = getelementptr %Run, ptr %run, i32 0, i32 2
  %slots = load ptr, ptr %slots.at
  %scratches.at = getelementptr %Run, ptr %run, i32 0, i32 3
  %scratches = load ptr, ptr %scratches.at
  %stride.at = getelementptr %Run, ptr %run, i32 0, i32 4
  %stride = load i64, ptr %stride.at
  %scratch.offset = mul i64 %stride, %thread
  %scratch = getelementptr i8, ptr %scratches, i64 %scratch.offset
  %counters.at = getelementptr %Run, ptr %run, i32 0, i32 5
  %counters = load ptr, ptr %counters.at
  %status = getelementptr %Run, ptr %run, i32 0, i32 7
  %has_company = icmp ugt i64 %threads, 1
  br label %step
step:
  %n = phi i64 [0, %0], [%n.next, %next]
  %was_last = phi i1 [false, %0], [%is_last, %next]
  %first_line = mul i64 %n, %threads
  %own_counters = getelementptr [8 x i64], ptr %counters, i64 %first_line
  call void @fetch_tables(ptr %steps, i64 %n, i64 %count, ptr %own_counters, i64 %thread, i64 %threads)
  %wait_kind.at = getelementptr %Step, ptr %steps, i64 %n, i32 4
  %wait_kind = load i64, ptr %wait_kind.at
  switch i64 %wait_kind, label %decide [i64 1, label %meet
                                    i64 2, label %arrive]
meet:
  br i1 %has_company, label %wait, label %decide
wait:
  %this = getelementptr %Step, ptr %steps, i64 %n
  %met = call i1 @await(ptr %this, ptr %slots, ptr %own_counters, ptr %fetched, i64 %thread, i64 %threads)
  br i1 %met, label %decide, label %rest
rest:
  %barrier.at = getelementptr %Run, ptr %run, i32 0, i32 9
  %barrier = load ptr, ptr %barrier.at
  call void %barrier()
  br label %decide
arrive:
  %arrivals = getelementptr i64, ptr %own_counters, i64 1
  %earlier = atomicrmw add ptr %arrivals, i64 1 acq_rel
  %arrived = add i64 %earlier, 1
  %all_here = icmp eq i64 %arrived, %threads
  br label %decide
decide:
  %is_last = phi i1 [%was_last, %step], [false, %meet], [false, %wait], [false, %rest], [%all_here, %arrive]
  %most.at = getelementptr %Step, ptr %steps, i64 %n, i32 2
  %most = load i64, ptr %most.at
  %team = call i64 @llvm.umin.i64(i64 %most, i64 %threads)
  %leader.at = getelementptr %Step, ptr %steps, i64 %n, i32 3
  %leader.wanted = load i64, ptr %leader.at
  %leader.latest = sub i64 %threads, %team
  %leader = call i64 @llvm.umin.i64(i64 %leader.wanted, i64 %leader.latest)
  %from_leader = sub i64 %thread, %leader
  %is_tail = icmp uge i64 %wait_kind, 2
  %in_tail = select i1 %is_last, i64 0, i64 -1
  %member = select i1 %is_tail, i64 %in_tail, i64 %from_leader
  %in_team = icmp ult i64 %member, %team
  %so_far = load atomic i64, ptr %status monotonic, align 8
  %healthy = icmp eq i64 %so_far, 0
  %runs = and i1 %in_team, %healthy
  br i1 %runs, label %call, label %next
call:
  %worker.counters = getelementptr %Worker, ptr %worker, i32 0, i32 1
  store ptr %own_counters, ptr %worker.counters
  %worker.team = getelementptr %Worker, ptr %worker, i32 0, i32 2
  store i64 %team, ptr %worker.team
  %worker.owner = getelementptr %Worker, ptr %worker, i32 0, i32 3
  store i64 %member, ptr %worker.owner
  ; In a short call, moving a neighbour's data to this cache costs more than helping it saves.
  %short.at = getelementptr %Run, ptr %run, i32 0, i32 13
  %short = load i64, ptr %short.at
  %is_short = icmp ne i64 %short, 0
  %reach = select i1 %is_short, i64 1, i64 4
  %shares = call i64 @llvm.umin.i64(i64 %team, i64 %reach)
  %worker.shares = getelementptr %Worker, ptr %worker, i32 0, i32 4
  store i64 %shares, ptr %worker.shares
  %worker.held = getelementptr %Worker, ptr %worker, i32 0, i32 5
  store <2 x i64> zeroinitializer, ptr %worker.held, align 8
  %small.at = getelementptr %Step, ptr %steps, i64 %n, i32 8
  %small = load ptr, ptr %small.at
  call void @fetch_whole(ptr %small, ptr %slots)
  %kernel.at = getelementptr %Step, ptr %steps, i64 %n, i32 0
  %kernel = load ptr, ptr %kernel.at
  %arguments.at = getelementptr %Step, ptr %steps, i64 %n, i32 1
  %arguments = load ptr, ptr %arguments.at
  %fault = call i64 %kernel(ptr %slots, ptr %arguments, ptr %scratch, ptr %worker)
  %failed = icmp ne i64 %fault, 0
  br i1 %failed, label %report, label %next
report:
  %where = shl i64 %n, 8
  %code = or i64 %where, %fault
  cmpxchg ptr %status, i64 0, i64 %code monotonic monotonic
  br label %next
next:
  %n.next = add i64 %n, 1
  %finished = icmp uge i64 %n.next, %count
  br i1 %finished, label %done, label %step
done:
  ret void
}

; Large weights push everything else out of the caches. A kernel would start with several misses in
; a row, so the next one's table of arguments and counter are fetched now.
define internal void @fetch_tables(ptr %steps, i64 %n, i64 %count, ptr %counters, i64 %thread, i64 %threads) nounwind {
  %following = add i64 %n, 1
  %last = sub i64 %count, 1
  %next = call i64 @llvm.umin.i64(i64 %following, i64 %last)
  %arguments.at = getelementptr %Step, ptr %steps, i64 %next, i32 1
  %arguments = load ptr, ptr %arguments.at
  call void @llvm.prefetch.p0(ptr %arguments, i32 0, i32 3, i32 1)
  %further = getelementptr i8, ptr %arguments, i64 64
  call void @llvm.prefetch.p0(ptr %further, i32 0, i32 3, i32 1)
  %later = getelementptr %Step, ptr %arguments.at, i64 2
  call void @llvm.prefetch.p0(ptr %later, i32 0, i32 3, i32 1)
  %line = add i64 %threads, %thread
  %counter = getelementptr [8 x i64], ptr %counters, i64 %line
  call void @llvm.prefetch.p0(ptr %counter, i32 0, i32 3, i32 1)
  ret void
}

; `list` has pairs of a size and a slot, up to a size of 0.
define internal void @fetch_whole(ptr %list, ptr %slots) nounwind {
start:
  br label %next
next:
  %pair = phi ptr [%list, %start], [%pair.next, %line]
  %size = load i64, ptr %pair
  %is_end = icmp eq i64 %size, 0
  br i1 %is_end, label %done, label %tensor
tensor:
  %slot.at = getelementptr i64, ptr %pair, i64 1
  %slot = load i64, ptr %slot.at
  %address.at = getelementptr ptr, ptr %slots, i64 %slot
  %address = load ptr, ptr %address.at
  %pair.next = getelementptr i64, ptr %pair, i64 2
  br label %line
line:
  %bytes = phi i64 [0, %tensor], [%bytes.next, %line]
  %wanted = getelementptr i8, ptr %address, i64 %bytes
  call void @llvm.prefetch.p0(ptr %wanted, i32 0, i32 2, i32 1)
  %bytes.next = add i64 %bytes, 64
  %any_left = icmp ult i64 %bytes.next, %size
  br i1 %any_left, label %line, label %next
done:
  ret void
}

; A barrier at which a thread fetches its share of the next packed weight, so that memory is not
; idle. `fetched` has the slot of the weight that it last fetched, and how many bytes of that.
;
; A thread that has waited long sets the sign of the count of arrivals, unless all have arrived.
; Every thread then gets false, and goes on to a barrier at which it can sleep.
define internal i1 @await(ptr %step, ptr %slots, ptr %counters, ptr %fetched, i64 %thread, i64 %threads) nounwind {
start:
  %size.at = getelementptr %Step, ptr %step, i32 0, i32 6
  %size = load i64, ptr %size.at
  %has_none = icmp eq i64 %size, 0
  br i1 %has_none, label %no, label %arrive
arrive:
  %arrivals = getelementptr i64, ptr %counters, i64 1
  %earlier = atomicrmw add ptr %arrivals, i64 1 acq_rel
  %slot.at = getelementptr %Step, ptr %step, i32 0, i32 5
  %slot = load i64, ptr %slot.at
  %weight.at = getelementptr ptr, ptr %slots, i64 %slot
  %weight = load ptr, ptr %weight.at
  %share = udiv i64 %size, %threads
  %skipped = mul i64 %share, %thread
  %own = getelementptr i8, ptr %weight, i64 %skipped
  %most.at = getelementptr %Step, ptr %step, i32 0, i32 7
  %most = load i64, ptr %most.at
  %limit = call i64 @llvm.umin.i64(i64 %share, i64 %most)
  %bytes.at = getelementptr i64, ptr %fetched, i64 1
  %slot.before = load i64, ptr %fetched
  %bytes.before = load i64, ptr %bytes.at
  %is_same = icmp eq i64 %slot, %slot.before
  %bytes.first = select i1 %is_same, i64 %bytes.before, i64 0
  store i64 %slot, ptr %fetched
  br label %look
look:
  %bytes = phi i64 [%bytes.first, %arrive], [%bytes.next, %fetch], [%bytes, %spin], [%bytes, %tire]
  %turn = phi i64 [0, %arrive], [%turn, %fetch], [%turn.next, %spin], [%turn, %tire]
  store i64 %bytes, ptr %bytes.at
  %arrived = load atomic i64, ptr %arrivals acquire, align 8
  %is_over = icmp uge i64 %arrived, %threads
  br i1 %is_over, label %over, label %choose
choose:
  %any_left = icmp ult i64 %bytes, %limit
  br i1 %any_left, label %fetch, label %idle
fetch:
  %line = getelementptr i8, ptr %own, i64 %bytes
  call void @llvm.prefetch.p0(ptr %line, i32 0, i32 2, i32 1)
  %bytes.next = add i64 %bytes, 64
  br label %look
idle:
  %is_patient = icmp ult i64 %turn, 256
  br i1 %is_patient, label %spin, label %tire
spin:
  call void @pause()
  %turn.next = add i64 %turn, 1
  br label %look
tire:
  %signed = or i64 %arrived, -9223372036854775808
  cmpxchg ptr %arrivals, i64 %arrived, i64 %signed monotonic monotonic
  br label %look
over:
  %met = icmp eq i64 %arrived, %threads
  ret i1 %met
no:
  ret i1 false
}

; A thread works through its own run of tasks, then helps its next few neighbours with theirs.
; It takes a quarter of what is left of a run at once, since an atomic update waits for every store
; before it, and so stalls a stream. A team of one takes all its tasks, with no such update.
define internal i64 @claim(ptr %worker, i64 %tasks) nounwind {
  %held.at = getelementptr %Worker, ptr %worker, i32 0, i32 5
  %held_end.at = getelementptr %Worker, ptr %worker, i32 0, i32 6
  %held = load i64, ptr %held.at
  %held_end = load i64, ptr %held_end.at
  %has_one = icmp ult i64 %held, %held_end
  br i1 %has_one, label %give, label %take
take:
  %counters.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %counters = load ptr, ptr %counters.at
  %team.at = getelementptr %Worker, ptr %worker, i32 0, i32 2
  %team = load i64, ptr %team.at
  %owner.at = getelementptr %Worker, ptr %worker, i32 0, i32 3
  %shares.at = getelementptr %Worker, ptr %worker, i32 0, i32 4
  %is_alone = icmp eq i64 %team, 1
  br i1 %is_alone, label %alone, label %try
alone:
  store i64 %tasks, ptr %held_end.at
  %has_more = icmp slt i64 %held, %tasks
  br i1 %has_more, label %give, label %none
try:
  %owner = load i64, ptr %owner.at
  %neighbour = add i64 %owner, 1
  %first.scaled = mul i64 %tasks, %owner
  %first = udiv i64 %first.scaled, %team
  %end.scaled = mul i64 %tasks, %neighbour
  %end = udiv i64 %end.scaled, %team
  %counter = getelementptr [8 x i64], ptr %counters, i64 %owner
  %gone = load atomic i64, ptr %counter monotonic, align 8
  %front = add i64 %first, %gone
  %left = sub i64 %end, %front
  %is_any_left = icmp sgt i64 %left, 0
  br i1 %is_any_left, label %update, label %move_on
update:
  %quarter = lshr i64 %left, 2
  %batch = call i64 @llvm.umax.i64(i64 %quarter, i64 1)
  %taken = atomicrmw add ptr %counter, i64 %batch monotonic
  %start = add i64 %first, %taken
  %found = icmp ult i64 %start, %end
  br i1 %found, label %hold, label %move_on
hold:
  %beyond = add i64 %start, %batch
  %batch_end = call i64 @llvm.umin.i64(i64 %beyond, i64 %end)
  store i64 %batch_end, ptr %held_end.at
  br label %give
give:
  %task = phi i64 [%held, %0], [%held, %alone], [%start, %hold]
  %task.next = add i64 %task, 1
  store i64 %task.next, ptr %held.at
  ret i64 %task
move_on:
  %owner.next = urem i64 %neighbour, %team
  store i64 %owner.next, ptr %owner.at
  %shares = load i64, ptr %shares.at
  %shares.next = sub i64 %shares, 1
  store i64 %shares.next, ptr %shares.at
  %any_left = icmp sgt i64 %shares.next, 0
  br i1 %any_left, label %try, label %none
none:
  ret i64 -1
}

declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
