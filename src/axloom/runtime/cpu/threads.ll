; A team of threads behind the four OpenMP functions that the launcher calls.
;
; The team is a tree: member 0 is the caller, and the children of member n are 8n+1 to 8n+8.
; Orders to start or to leave a barrier travel down it and arrivals travel up, so that no cache
; line has more than eight writers. A member hears from its parent and from its children strictly
; in turn, so one counter of messages serves for both.
;
; `threads.py` appends @pause, and the constants that differ between systems.

%Member = type {
  i64,         ; 0 messages not yet consumed
  i64,         ; 1 whether it sleeps
  [14 x i64],
  i64,         ; 3 its number
  [14 x i64],  ; 4 pthread_mutex_t
  [16 x i64],  ; 5 pthread_cond_t
  i64          ; 6 the time until which its core counts as crowded
}

@members = internal global [1024 x %Member] zeroinitializer, align 128
@taken = internal global i64 0, align 128  ; whether a caller has the team
@ready = internal global i64 0             ; how many members exist
@latest_question = internal global i64 0, align 128  ; when `is_at_hand` was last called
@body = internal global ptr null, align 128
@argument = internal global ptr null
@size = internal global i64 0
@own_member = internal global i64 0, align 128  ; a pthread_key_t, null outside the team

define i32 @initialise() nounwind {
  %error = call i32 @pthread_key_create(ptr @own_member, ptr null)
  ret i32 %error
}

; For a forked child, which inherits the memory of the team but none of its threads.
define void @forget_threads() nounwind {
  store i64 0, ptr @ready
  store i64 0, ptr @taken
  ret void
}

; A caller that finds the team taken works alone.
define void @parallel(ptr %body, ptr %argument, i32 %wanted.32, i32 %flags) nounwind {
  %was_taken = atomicrmw xchg ptr @taken, i64 1 acquire
  %is_free = icmp eq i64 %was_taken, 0
  br i1 %is_free, label %together, label %alone
alone:
  call void %body(ptr %argument)
  ret void
together:
  %wanted.64 = zext i32 %wanted.32 to i64
  %wanted.some = call i64 @llvm.umax.i64(i64 %wanted.64, i64 1)
  %wanted = call i64 @llvm.umin.i64(i64 %wanted.some, i64 1024)
  %size = call i64 @recruit(i64 %wanted)
  store i64 %size, ptr @size
  store ptr %body, ptr @body
  store ptr %argument, ptr @argument
  %key = load i64, ptr @own_member
  call i32 @pthread_setspecific(i64 %key, ptr @members)
  call void @take_part(ptr @members)
  call i32 @pthread_setspecific(i64 %key, ptr null)
  store atomic i64 0, ptr @taken release, align 8
  ret void
}

; Whether a short call should use the team. It should if such calls come so close together that
; the threads spin between them, which they do not on a crowded core.
define i32 @is_at_hand() nounwind {
  %now = call i64 @nanoseconds()
  %before = atomicrmw xchg ptr @latest_question, i64 %now monotonic
  %gap = sub i64 %now, %before
  %is_close = icmp slt i64 %gap, 200000
  %ready = load atomic i64, ptr @ready monotonic, align 8
  br i1 %is_close, label %each, label %no
each:
  %number = phi i64 [0, %0], [%number.next, %look]
  %finished = icmp uge i64 %number, %ready
  br i1 %finished, label %yes, label %look
look:
  %crowded_until.at = getelementptr %Member, ptr @members, i64 %number, i32 6
  %crowded_until = load atomic i64, ptr %crowded_until.at monotonic, align 8
  %is_crowded = icmp slt i64 %now, %crowded_until
  %number.next = add i64 %number, 1
  br i1 %is_crowded, label %no, label %each
yes:
  ret i32 1
no:
  ret i32 0
}

define void @barrier() nounwind {
  %member = call ptr @current_member()
  %is_alone = icmp eq ptr %member, null
  br i1 %is_alone, label %done, label %arrive
arrive:
  call void @arrive(ptr %member)
  %is_root = icmp eq ptr %member, @members
  br i1 %is_root, label %leave, label %wait
wait:
  call void @receive(ptr %member, i64 1)
  br label %leave
leave:
  call void @release_children(ptr %member)
  br label %done
done:
  ret void
}

define i32 @thread_number() nounwind {
  %member = call ptr @current_member()
  %is_alone = icmp eq ptr %member, null
  br i1 %is_alone, label %alone, label %together
alone:
  ret i32 0
together:
  %number = call i64 @number_of(ptr %member)
  %number.32 = trunc i64 %number to i32
  ret i32 %number.32
}

define i32 @team_size() nounwind {
  %member = call ptr @current_member()
  %is_alone = icmp eq ptr %member, null
  br i1 %is_alone, label %alone, label %together
alone:
  ret i32 1
together:
  %size = load i64, ptr @size
  %size.32 = trunc i64 %size to i32
  ret i32 %size.32
}

; Gives the size of the team, which is less than `wanted` if the system refuses a thread.
define internal i64 @recruit(i64 %wanted) nounwind {
  br label %count
count:
  %ready = load i64, ptr @ready
  %enough = icmp uge i64 %ready, %wanted
  br i1 %enough, label %complete, label %prepare
prepare:
  %member = getelementptr %Member, ptr @members, i64 %ready
  store i64 0, ptr %member
  %sleeps = getelementptr %Member, ptr %member, i32 0, i32 1
  store i64 0, ptr %sleeps
  %number = getelementptr %Member, ptr %member, i32 0, i32 3
  store i64 %ready, ptr %number
  %mutex = getelementptr %Member, ptr %member, i32 0, i32 4
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  %condition = getelementptr %Member, ptr %member, i32 0, i32 5
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %is_caller = icmp eq i64 %ready, 0
  br i1 %is_caller, label %add, label %start
start:
  %started = call i1 @start_worker(ptr %member)
  br i1 %started, label %add, label %refused
add:
  %ready.next = add i64 %ready, 1
  store i64 %ready.next, ptr @ready
  br label %count
refused:
  ret i64 %ready
complete:
  ret i64 %wanted
}

; A new thread inherits the signal mask, so it is never the one that a signal is delivered to.
define internal i1 @start_worker(ptr %member) nounwind {
  %thread = alloca i64
  %old_mask = alloca [128 x i8], align 8
  %set_mask = load i32, ptr @SIG_SETMASK
  call i32 @pthread_sigmask(i32 %set_mask, ptr @BLOCKED_SIGNALS, ptr %old_mask)
  %error = call i32 @pthread_create(ptr %thread, ptr null, ptr @work, ptr %member)
  call i32 @pthread_sigmask(i32 %set_mask, ptr %old_mask, ptr null)
  %started = icmp eq i32 %error, 0
  ret i1 %started
}

define internal ptr @work(ptr %member) nounwind {
  %key = load i64, ptr @own_member
  call i32 @pthread_setspecific(i64 %key, ptr %member)
  br label %next
next:
  call void @receive(ptr %member, i64 1)
  call void @take_part(ptr %member)
  br label %next
}

define internal void @take_part(ptr %member) nounwind {
  call void @release_children(ptr %member)
  %body = load ptr, ptr @body
  %argument = load ptr, ptr @argument
  call void %body(ptr %argument)
  call void @arrive(ptr %member)
  ret void
}

define internal void @release_children(ptr %member) nounwind {
start:
  %first = call i64 @first_child(ptr %member)
  %end = call i64 @end_of_children(i64 %first)
  br label %next
next:
  %number = phi i64 [%first, %start], [%number.next, %release]
  %any_left = icmp ult i64 %number, %end
  br i1 %any_left, label %release, label %done
release:
  %child = getelementptr %Member, ptr @members, i64 %number
  call void @send(ptr %child)
  %number.next = add i64 %number, 1
  br label %next
done:
  ret void
}

; Waits for the member's children, then tells its parent.
define internal void @arrive(ptr %member) nounwind {
  %first = call i64 @first_child(ptr %member)
  %end = call i64 @end_of_children(i64 %first)
  %has_children = icmp ult i64 %first, %end
  br i1 %has_children, label %wait, label %gathered
wait:
  %children = sub i64 %end, %first
  call void @receive(ptr %member, i64 %children)
  br label %gathered
gathered:
  %is_root = icmp eq ptr %member, @members
  br i1 %is_root, label %done, label %report
report:
  %number = call i64 @number_of(ptr %member)
  %before = sub i64 %number, 1
  %parent.number = udiv i64 %before, 8
  %parent = getelementptr %Member, ptr @members, i64 %parent.number
  call void @send(ptr %parent)
  br label %done
done:
  ret void
}

; The sender counts, then looks for a sleeper; a sleeper says so, then looks at the count. All four
; steps are sequentially consistent, so at least one of the two sees the other.
define internal void @send(ptr %member) nounwind {
  atomicrmw add ptr %member, i64 1 seq_cst
  %sleeps.at = getelementptr %Member, ptr %member, i32 0, i32 1
  %sleeps = load atomic i64, ptr %sleeps.at seq_cst, align 8
  %is_awake = icmp eq i64 %sleeps, 0
  br i1 %is_awake, label %done, label %wake
wake:
  ; The sleeper holds the mutex until it waits. Signalled after that, it wakes to find it free.
  %mutex = getelementptr %Member, ptr %member, i32 0, i32 4
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  %condition = getelementptr %Member, ptr %member, i32 0, i32 5
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

define internal void @receive(ptr %member, i64 %count) nounwind {
  %came = call i1 @poll(ptr %member, i64 %count)
  br i1 %came, label %consume, label %lie_down
lie_down:
  %sleeps = getelementptr %Member, ptr %member, i32 0, i32 1
  %mutex = getelementptr %Member, ptr %member, i32 0, i32 4
  %condition = getelementptr %Member, ptr %member, i32 0, i32 5
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %sleeps seq_cst, align 8
  br label %look
look:
  %messages = load atomic i64, ptr %member seq_cst, align 8
  %enough = icmp uge i64 %messages, %count
  br i1 %enough, label %get_up, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %look
get_up:
  store atomic i64 0, ptr %sleeps monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %consume
consume:
  ; No further message can come until this member has sent one.
  store atomic i64 0, ptr %member monotonic, align 8
  ret void
}

; Whether the messages come within half a millisecond. Between short spins the core is offered to
; other threads, as the one that is awaited may be waiting for it.
;
; A busy stranger keeps an offered core for a whole time slice, whereas a sleeper that is woken gets
; it back at once. So after an offer that lasts a millisecond, there are none for the next 100.
define internal i1 @poll(ptr %member, i64 %count) nounwind {
  %crowded_until.at = getelementptr %Member, ptr %member, i32 0, i32 6
  %at_once = call i1 @spin(ptr %member, i64 %count)
  br i1 %at_once, label %came, label %set_deadline
set_deadline:
  %start = call i64 @nanoseconds()
  %deadline = add i64 %start, 500000
  %crowded_until = load i64, ptr %crowded_until.at
  %is_crowded = icmp slt i64 %start, %crowded_until
  br i1 %is_crowded, label %give_up, label %yield
yield:
  %before = phi i64 [%start, %set_deadline], [%now, %check_time]
  call i32 @sched_yield()
  %now = call i64 @nanoseconds()
  %away = sub i64 %now, %before
  %lost_core = icmp sgt i64 %away, 1000000
  br i1 %lost_core, label %crowded, label %look
crowded:
  %later = add i64 %now, 100000000
  store i64 %later, ptr %crowded_until.at
  br label %give_up
look:
  %soon = call i1 @spin(ptr %member, i64 %count)
  br i1 %soon, label %came, label %check_time
check_time:
  %is_late = icmp sgt i64 %now, %deadline
  br i1 %is_late, label %give_up, label %yield
came:
  ret i1 true
give_up:
  ret i1 false
}

define internal i1 @spin(ptr %member, i64 %count) nounwind {
start:
  br label %look
look:
  %turn = phi i64 [0, %start], [%turn.next, %rest]
  %messages = load atomic i64, ptr %member acquire, align 8
  %enough = icmp uge i64 %messages, %count
  br i1 %enough, label %done, label %rest
rest:
  call void @pause()
  %turn.next = add i64 %turn, 1
  %goes_on = icmp ult i64 %turn.next, 128
  br i1 %goes_on, label %look, label %done
done:
  ret i1 %enough
}

define internal i64 @nanoseconds() nounwind {
  %time = alloca [2 x i64]
  %clock = load i32, ptr @CLOCK_MONOTONIC
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

define internal ptr @current_member() nounwind {
  %key = load i64, ptr @own_member
  %member = call ptr @pthread_getspecific(i64 %key)
  ret ptr %member
}

define internal i64 @number_of(ptr %member) nounwind {
  %number.at = getelementptr %Member, ptr %member, i32 0, i32 3
  %number = load i64, ptr %number.at
  ret i64 %number
}

define internal i64 @first_child(ptr %member) nounwind {
  %number = call i64 @number_of(ptr %member)
  %scaled = mul i64 %number, 8
  %first = add i64 %scaled, 1
  ret i64 %first
}

define internal i64 @end_of_children(i64 %first) nounwind {
  %full = add i64 %first, 8
  %size = load i64, ptr @size
  %end = call i64 @llvm.umin.i64(i64 %full, i64 %size)
  ret i64 %end
}

declare i64 @llvm.umin.i64(i64, i64)
declare i64 @llvm.umax.i64(i64, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
