import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.acl.common.*;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.*;
import org.apache.rocketmq.client.consumer.listener.*;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.*;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.*;
import org.apache.rocketmq.remoting.RPCHook;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** One server under test, and clients for it. Nothing here knows which server it is. */
class Target extends Steps {
    static final RPCHook ROOT = signed("tester", "test-secret");
    private static final AtomicInteger instances = new AtomicInteger();

    final String address, broker;
    final DefaultMQAdminExt admin = new DefaultMQAdminExt(ROOT, PATIENCE_MS);
    final DefaultMQProducer producer;

    Target(String address) throws Exception {
        this.address = address;
        aim(admin).start();
        await("the broker to register", () -> !admin.examineBrokerClusterInfo().getBrokerAddrTable().isEmpty());
        broker = admin.examineBrokerClusterInfo().getBrokerAddrTable().values().iterator().next().selectBrokerAddr();
        producer = start(new DefaultMQProducer("senders", ROOT));
    }

    static RPCHook signed(String accessKey, String secret) {
        return new AclClientRPCHook(new SessionCredentials(accessKey, secret));
    }

    /** Gives the client connections of its own, as if it were another process. */
    <T extends ClientConfig> T aim(T client) {
        client.setNamesrvAddr(address);
        client.setInstanceName("client" + instances.incrementAndGet());
        client.setMqClientApiTimeout(PATIENCE_MS);
        return client;
    }

    <T extends DefaultMQProducer> T start(T producer) throws Exception {
        producer.setSendMsgTimeout(PATIENCE_MS);
        aim(producer).start();
        return producer;
    }

    String topic(String name, int queues) throws Exception {
        admin.createAndUpdateTopicConfig(broker, new TopicConfig(name, queues, queues));
        awaitRoute(producer, name);
        return name;
    }

    /** A send would wait only 3 s for the other threads' look-ups, and then take the topic for one that is missing. */
    @SuppressWarnings("deprecation")
    static void awaitRoute(DefaultMQProducer producer, String topic) throws Exception {
        var inside = producer.getDefaultMQProducerImpl();
        await("a route to " + topic, () -> {
            inside.getMqClientFactory().updateTopicRouteInfoFromNameServer(topic);
            return inside.getTopicPublishInfoTable().containsKey(topic);
        });
    }

    /** RocketMQ puts a message in its queue only after it has acknowledged it. */
    void awaitQueued(String topic) throws Exception {
        await("a message in " + topic, () -> admin.examineTopicStats(topic).getOffsetTable().values().stream()
            .anyMatch(queue -> queue.getMaxOffset() > 0));
    }

    DefaultMQPushConsumer pushConsumer(String group, String topic, String tags) throws Exception {
        return prepare(new DefaultMQPushConsumer(group, ROOT, new AllocateMessageQueueAveragely()), topic, tags);
    }

    DefaultMQPushConsumer prepare(DefaultMQPushConsumer consumer, String topic, String tags) throws Exception {
        aim(consumer).setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setConsumeThreadMin(1);
        consumer.setAwaitTerminationMillisWhenShutdown(PATIENCE_MS);  // A message counts once its listener has returned.
        consumer.subscribe(topic, tags);
        return consumer;
    }

    /** Starts the consumer. The list grows as messages come. */
    static List<MessageExt> collect(DefaultMQPushConsumer consumer) throws Exception {
        List<MessageExt> received = new CopyOnWriteArrayList<>();
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            received.addAll(messages);
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        return received;
    }

    DefaultLitePullConsumer litePuller(String group) throws Exception {
        DefaultLitePullConsumer consumer = aim(new DefaultLitePullConsumer(group, ROOT));
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.setAutoCommit(false);
        consumer.setPullThreadNums(4);
        return consumer;
    }

    static List<MessageExt> poll(DefaultLitePullConsumer consumer, int count) throws Exception {
        List<MessageExt> received = new ArrayList<>();
        await(count + " messages", () -> {
            received.addAll(consumer.poll(50));
            return received.size() >= count;
        });
        return received;
    }

    List<MessageExt> read(String topic, int count) throws Exception {
        DefaultLitePullConsumer consumer = litePuller("readers");
        consumer.start();
        try {
            consumer.assign(consumer.fetchMessageQueues(topic));
            return poll(consumer, count);
        } finally {
            consumer.shutdown();
        }
    }

    SendResult send(String topic, int queue, String body) throws Exception {
        return producer.send(message(topic, body), (queues, message, unused) -> queues.get(queue), null);
    }
}
