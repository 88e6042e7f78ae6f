import java.util.*;
import java.util.concurrent.*;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.remoting.protocol.heartbeat.MessageModel;

/** Each public method is a scenario. */
@SuppressWarnings("deprecation")
class Consuming extends Steps {
    public static void tagFilterAndLongPolling(Target to) throws Exception {
        String topic = to.topic("colours", 1);
        for (String tag : List.of("red", "green", "blue", "green")) to.producer.send(new Message(topic, tag, tag.getBytes()));
        DefaultMQPushConsumer consumer = to.pushConsumer("picky", topic, "red || blue");
        List<MessageExt> received = Target.collect(consumer);
        await("the backlog", () -> received.size() == 2);
        Thread.sleep(300);
        to.producer.send(new Message(topic, "red", "fresh".getBytes()));
        long sent = System.currentTimeMillis();
        await("the fresh one", () -> received.size() == 3);
        check(System.currentTimeMillis() - sent < 13_000, "the pull was not woken, but ran out after its 15 seconds");
        same(List.of("red", "blue", "fresh"), bodies(received));
        consumer.shutdown();
    }

    public static void orderWithinAQueue(Target to) throws Exception {
        String topic = to.topic("steps", 2);
        for (int step = 0; step < 40; step++) to.send(topic, step % 2, "" + step);
        Map<Integer, List<Integer>> seen = Map.of(0, new CopyOnWriteArrayList<>(), 1, new CopyOnWriteArrayList<>());
        DefaultMQPushConsumer consumer = to.pushConsumer("orderly", topic, "*");
        consumer.setSuspendCurrentQueueTimeMillis(10);
        consumer.setMaxReconsumeTimes(1);
        consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            MessageExt message = messages.get(0);
            boolean fails = body(message).equals("39") || body(message).equals("6") && message.getReconsumeTimes() == 0;
            if (fails) return ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
            seen.get(message.getQueueId()).add(Integer.valueOf(body(message)));
            return ConsumeOrderlyStatus.SUCCESS;
        });
        consumer.start();
        // It hands a message back through this producer, and does so again if that takes 3 s.
        consumer.getDefaultMQPushConsumerImpl().getmQClientFactory().getDefaultMQProducer().setSendMsgTimeout(PATIENCE_MS);
        await("all steps", () -> seen.get(0).size() + seen.get(1).size() == 39);
        same(IntStream.range(0, 20).map(i -> 2 * i).boxed().toList(), seen.get(0));
        same(IntStream.range(0, 19).map(i -> 2 * i + 1).boxed().toList(), seen.get(1));
        await("dead letters", () -> to.admin.examineTopicRouteInfo("%DLQ%orderly") != null);
        same(List.of("39"), bodies(to.read("%DLQ%orderly", 1)));
        consumer.shutdown();
    }

    public static void rebalancing(Target to) throws Exception {
        String topic = to.topic("shared", 4);
        DefaultMQPushConsumer first = to.pushConsumer("sharers", topic, "*"), second = to.pushConsumer("sharers", topic, "*");
        List<MessageExt> firsts = Target.collect(first);
        await("one to have all", () -> queuesOf(first, topic) == 4);
        List<MessageExt> seconds = Target.collect(second);
        await("each to have half", () -> queuesOf(first, topic) == 2 && queuesOf(second, topic) == 2);
        for (int queue = 0; queue < 4; queue++) to.send(topic, queue, "both");
        await("each to get half", () -> firsts.size() == 2 && seconds.size() == 2);
        // RocketMQ may tell the heir a queue's offset before it handles the commit that came ahead of the farewell.
        // It may also lose one of a group's first commits.
        await("their commits", () -> {
            for (var member : List.of(first, second)) member.getDefaultMQPushConsumerImpl().persistConsumerOffset();
            var queues = to.admin.examineConsumeStats("sharers", topic).getOffsetTable().values();
            return queues.stream().filter(queue -> queue.getConsumerOffset() == 1).count() == 4;
        });
        second.shutdown();
        for (int queue = 0; queue < 4; queue++) to.send(topic, queue, "one");
        await("the one left to get all", () -> Collections.frequency(bodies(firsts), "one") == 4);
        same(6, firsts.size());
        first.shutdown();
    }

    public static void broadcast(Target to) throws Exception {
        String topic = to.topic("news", 2);
        List<DefaultMQPushConsumer> all = List.of(to.pushConsumer("all", topic, "*"), to.pushConsumer("all", topic, "*"));
        List<List<MessageExt>> received = new ArrayList<>();
        for (DefaultMQPushConsumer consumer : all) {
            consumer.setMessageModel(MessageModel.BROADCASTING);
            received.add(Target.collect(consumer));
        }
        for (int queue = 0; queue < 2; queue++) to.send(topic, queue, "item " + queue);
        for (List<MessageExt> ones : received) await("both items", () -> sorted(ones).equals(List.of("item 0", "item 1")));
        all.forEach(DefaultMQPushConsumer::shutdown);
    }

    public static void retriesAndDeadLetters(Target to) throws Exception {
        String topic = to.topic("chores", 1);
        to.topic("%RETRY%doers", 1);  // Or RocketMQ's client finds it only after 20 seconds.
        List<String> tries = new CopyOnWriteArrayList<>();
        DefaultMQPushConsumer consumer = to.pushConsumer("doers", topic, "chore");
        consumer.setMaxReconsumeTimes(2);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            MessageExt message = messages.get(0);
            tries.add(message.getTopic() + " " + body(message) + " " + message.getReconsumeTimes());
            context.setDelayLevelWhenNextConsume(1);
            boolean works = body(message).equals("hard") && message.getReconsumeTimes() == 1;
            return works ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS : ConsumeConcurrentlyStatus.RECONSUME_LATER;
        });
        consumer.start();
        to.producer.send(new Message(topic, "chore", "hard".getBytes()));
        SendResult sent = to.producer.send(new Message(topic, "chore", "k9", "vain".getBytes()));
        await("dead letters", () -> tries.size() >= 5 && to.admin.examineTopicRouteInfo("%DLQ%doers") != null);
        MessageExt dead = to.read("%DLQ%doers", 1).get(0);
        consumer.shutdown();
        same(List.of("chores hard 0", "chores hard 1", "chores vain 0", "chores vain 1", "chores vain 2"),
            tries.stream().sorted().toList());
        same(List.of("vain", "k9", "chore", 3), List.of(body(dead), dead.getKeys(), dead.getTags(), dead.getReconsumeTimes()));
        same(List.of(sent.getMsgId(), topic), List.of(dead.getMsgId(), dead.getProperty("RETRY_TOPIC")));
        same(sent.getOffsetMsgId(), dead.getProperty("ORIGIN_MESSAGE_ID"));
    }

    public static void litePullSeeksCommitsAndResumes(Target to) throws Exception {
        String topic = to.topic("ledger", 1);
        MessageQueue queue = to.send(topic, 0, "a").getMessageQueue();
        long between = pause();
        for (String body : List.of("b", "c")) to.send(topic, 0, body);
        DefaultLitePullConsumer consumer = to.litePuller("clerks");
        consumer.start();
        consumer.assign(List.of(queue));
        same(List.of("a", "b", "c"), bodies(Target.poll(consumer, 3)));
        same(1L, consumer.offsetForTimestamp(queue, between));
        consumer.seek(queue, 1);
        same(List.of("b", "c"), bodies(Target.poll(consumer, 2)));
        consumer.commit(Map.of(queue, 2L), true);
        await("the commit", () -> to.admin.examineConsumeStats("clerks", topic).computeTotalDiff() == 1);
        consumer.shutdown();

        DefaultLitePullConsumer next = to.litePuller("clerks");
        next.subscribe(topic, "*");
        next.start();
        same(List.of("c"), bodies(Target.poll(next, 1)));
        next.shutdown();
    }

    public static void aRunningConsumerIsSetBack(Target to) throws Exception {
        String topic = to.topic("replay", 1);
        to.send(topic, 0, "old");
        long between = pause();
        to.send(topic, 0, "new");
        DefaultMQPushConsumer consumer = to.pushConsumer("replayers", topic, "*");
        List<MessageExt> received = Target.collect(consumer);
        await("both", () -> received.size() == 2);
        same(List.of(1L), List.copyOf(to.admin.resetOffsetByTimestamp(topic, "replayers", between, true).values()));
        to.send(topic, 0, "newer");
        await("the replay", () -> Collections.frequency(bodies(received), "new") == 2);
        same(1, Collections.frequency(bodies(received), "old"));
        consumer.shutdown();
    }

    public static void sqlFiltersAreRefused(Target to) throws Exception {
        DefaultMQPushConsumer consumer = to.pushConsumer("sifters", to.topic("sifted", 1), "*");
        consumer.subscribe("sifted", MessageSelector.bySql("size > 3"));
        String refusal = refusal(() -> Target.collect(consumer));
        check(refusal.contains("SQL92"), refusal);
    }

    private static long queuesOf(DefaultMQPushConsumer consumer, String topic) {
        var queues = consumer.getDefaultMQPushConsumerImpl().getRebalanceImpl().getProcessQueueTable().keySet();
        return queues.stream().filter(queue -> queue.getTopic().equals(topic)).count();
    }
}
