import java.util.*;
import java.util.concurrent.*;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.*;

/** Each public method is a scenario. */
class Sending extends Steps {
    public static void everyWayOfSending(Target to) throws Exception {
        String topic = to.topic("ways", 1);
        same(0L, to.producer.send(message(topic, "sync")).getQueueOffset());
        CompletableFuture<SendResult> async = new CompletableFuture<>();
        to.producer.send(message(topic, "async"), new SendCallback() {
            public void onSuccess(SendResult result) { async.complete(result); }
            public void onException(Throwable fault) { async.completeExceptionally(fault); }
        });
        same(SendStatus.SEND_OK, async.get().getSendStatus());
        Message tagged = new Message(topic, "red", "k1", "batch 2".getBytes());
        tagged.setFlag(3);
        SendResult batch = to.producer.send(List.of(message(topic, "batch 1"), tagged));
        same(2L, batch.getQueueOffset());
        to.producer.sendOneway(message(topic, "one-way"));

        List<MessageExt> read = to.read(topic, 5);
        same(List.of("sync", "async", "batch 1", "batch 2", "one-way"), bodies(read));
        same(List.of(0L, 1L, 2L, 3L, 4L), read.stream().map(MessageExt::getQueueOffset).toList());
        same(batch.getOffsetMsgId(), offsetId(read.get(2)) + "," + offsetId(read.get(3)));
        same(List.of("red", "k1", 3), List.of(read.get(3).getTags(), read.get(3).getKeys(), read.get(3).getFlag()));
        same(null, read.get(2).getTags());
    }

    public static void tagsKeysAndProperties(Target to) throws Exception {
        Message sent = new Message(to.topic("parts", 2), "paid", new byte[] {0, -1, 10, 13});
        sent.setKeys(List.of("order-7", "user-3"));
        sent.setFlag(-5);
        sent.putUserProperty("città", "Zürich \"€\" \\ 😀\n");
        long before = System.currentTimeMillis();
        SendResult result = to.producer.send(sent);
        long after = System.currentTimeMillis();

        MessageExt read = to.read("parts", 1).get(0);
        check(Arrays.equals(sent.getBody(), read.getBody()), "the body changed");
        same(List.of("parts", "paid", "order-7 user-3"), List.of(read.getTopic(), read.getTags(), read.getKeys()));
        same(sent.getUserProperty("città"), read.getUserProperty("città"));
        same(List.of(-5, 0), List.of(read.getFlag(), read.getReconsumeTimes()));
        same(List.of(result.getMsgId(), result.getOffsetMsgId()), List.of(read.getMsgId(), offsetId(read)));
        same(result.getMessageQueue().getQueueId(), read.getQueueId());
        for (long time : List.of(read.getBornTimestamp(), read.getStoreTimestamp()))
            check(before <= time && time <= after, "a time is " + time);
    }

    public static void compressedBodies(Target to) throws Exception {
        String topic = to.topic("squeezed", 1), text = "a long body ".repeat(10_000);
        DefaultMQProducer producer = to.start(new DefaultMQProducer("squeezers", Target.ROOT));
        for (CompressionType codec : CompressionType.values()) {
            producer.setCompressType(codec);
            producer.send(message(topic, text));
        }
        producer.shutdown();
        check(List.of(text, text, text).equals(bodies(to.read(topic, 3))), "a body changed");
    }

    public static void theFirstSendCreatesATopic(Target to) throws Exception {
        to.producer.send(message("unheard-of", "first"));
        await("its route", () -> to.admin.examineTopicStats("unheard-of").getOffsetTable().size() > 0);
        same(List.of("first"), bodies(to.read("unheard-of", 1)));
    }

    public static void delays(Target to) throws Exception {
        DefaultMQPushConsumer consumer = to.pushConsumer("patient", to.topic("later", 1), "*");
        List<MessageExt> received = Target.collect(consumer);
        long began = System.currentTimeMillis();
        Message byLevel = message("later", "level"), byDelay = message("later", "span"), byTime = message("later", "time");
        byLevel.setDelayTimeLevel(1);
        byDelay.setDelayTimeSec(3);
        byTime.setDeliverTimeMs(began + 3000);
        for (Message message : List.of(byLevel, byDelay, byTime)) to.producer.send(message);
        await("all three", () -> received.size() == 3);
        consumer.shutdown();
        same(List.of("level", "span", "time"), sorted(received));
        for (MessageExt message : received)  // RocketMQ's timer may be a second early.
            check(message.getStoreTimestamp() >= began + (body(message).equals("level") ? 1000 : 2000), "too early");
    }

    public static void transactionsWithCheckBack(Target to) throws Exception {
        String topic = to.topic("deals", 1);
        List<String> checked = new CopyOnWriteArrayList<>();
        Map<String, String> ids = new ConcurrentHashMap<>();
        TransactionMQProducer producer = new TransactionMQProducer("dealers", Target.ROOT);
        producer.setTransactionListener(new TransactionListener() {
            public LocalTransactionState executeLocalTransaction(Message message, Object verdict) {
                ids.put(message.getTransactionId(), body(message));
                return (LocalTransactionState) verdict;
            }

            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                String body = ids.get(message.getTransactionId());
                if (!body(message).equals(body) || !message.getTopic().equals(topic)) return LocalTransactionState.UNKNOW;
                checked.add(body);
                if (body.startsWith("no")) return LocalTransactionState.ROLLBACK_MESSAGE;
                boolean isFirstCheck = Collections.frequency(checked, body) == 1;
                return isFirstCheck ? LocalTransactionState.UNKNOW : LocalTransactionState.COMMIT_MESSAGE;
            }
        });
        Target.awaitRoute(to.start(producer), topic);
        // RocketMQ uses up the checks of a producer that it has not heard from. A heartbeat that is due before the
        // client knows a broker goes nowhere, and the next comes 30 s later.
        await("a heartbeat", () -> producer.getDefaultMQProducerImpl().getMqClientFactory().sendHeartbeatToAllBrokerWithLock()
            && to.admin.examineProducerConnectionInfo("dealers", topic) != null);
        producer.sendMessageInTransaction(message(topic, "no"), LocalTransactionState.ROLLBACK_MESSAGE);
        producer.sendMessageInTransaction(message(topic, "no, late"), LocalTransactionState.UNKNOW);
        producer.sendMessageInTransaction(message(topic, "yes"), LocalTransactionState.COMMIT_MESSAGE);
        producer.sendMessageInTransaction(message(topic, "yes, late"), LocalTransactionState.UNKNOW);
        DefaultMQPushConsumer consumer = to.pushConsumer("auditors", topic, "*");
        List<MessageExt> received = Target.collect(consumer);
        await("the late commit", () -> bodies(received).containsAll(List.of("yes", "yes, late")) && checked.contains("no, late"));
        same(Set.of("yes", "yes, late"), Set.copyOf(bodies(received)));  // RocketMQ may commit twice.
        check(Collections.frequency(checked, "yes, late") >= 2, "checks: " + checked);
        consumer.shutdown();
        producer.shutdown();
    }
}
